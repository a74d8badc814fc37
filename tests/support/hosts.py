"""Made-up /proc and /sys trees."""

from shardwise.host import Host


def fake_host(root, files):
    for name, text in ({"proc/self/cgroup": "0::/\n"} | files).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return Host(root)
