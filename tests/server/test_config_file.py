"""Which models the operator's flags and file come to."""

import pytest

from shardwise.errors import InvalidArgument
from shardwise.server.config_file import read_entries
from shardwise.server.model_entry import ModelEntry

ONE = '[[models]]\nmodel = "owner/a"\n'


def entries_of(tmp_path, text, *models, name="", **options):
    (tmp_path / "models.toml").write_text(text, encoding="utf-8")
    return read_entries(models, tmp_path / "models.toml", ModelEntry(name, "", options))


def test_flags_are_for_every_model_and_the_file_overrides_them(tmp_path):
    (tmp_path / "weights").mkdir()
    text = f'\ufeff{ONE}tp = 3\nmax_context = 9\n[[models]]\nmodel = "weights"\nname = "b.1"\nmax_queue = 7\n'
    named, first, second = entries_of(tmp_path, text, "owner/c", tp=2, max_context=64)
    assert [(each.name, each.model) for each in (named, first)] == [("owner/c",) * 2, ("owner/a",) * 2]
    assert (second.name, second.model, second.max_queue) == ("b.1", str(tmp_path / "weights"), 7)
    assert named.options == second.options == {"tp": 2, "max_context": 64}
    assert first.without_generation_flags().options == {"tp": 3, "max_context": 9}
    assert second.without_generation_flags().options == {"tp": 2}


@pytest.mark.parametrize(
    ("text", "flags", "message"),
    [
        ("", {}, r"a \[\[models\]\] table"),
        ("models:\n  - model: a", {}, "cannot be read as TOML.*line 1"),
        (f"tp = 2\n{ONE}", {}, "'tp' outside"),
        ("[[models]]\ntp = 2", {}, "Model 1 of .*model = "),
        (f"{ONE}{ONE}max_model_len = 5", {}, "Model 2 of .*Use 'max_context'"),
        (f'{ONE}tp = "two"', {}, "tp.*must be an integer"),
        (f'{ONE}trust_remote_code = "false"', {}, "trust_remote_code must be one of"),
        (f"{ONE}name = 5", {}, "name must be text"),
        (f'{ONE}adapters = ["a"]', {}, "adapters must be a table"),
        ('[[models]]\nmodel = "./nothing"', {}, "nothing does not exist"),
        (ONE * 2, {}, "2 models or adapters are named 'owner/a'"),
        (f'{ONE}{ONE}name = "b"', {"tokenizer": "owner/t"}, "--tokenizer is for one model"),
        (f'{ONE}{ONE}name = "b"', {"name": "m"}, "--served-model-name is for one model"),
    ],
)
def test_a_mistake_is_named(text, flags, message, tmp_path):
    with pytest.raises(InvalidArgument, match=message):
        entries_of(tmp_path, text, **flags)
