"""Which published models are optimized: `python benchmarks/survey.py FOLDER`.

FOLDER has a subfolder for each model, with its config.json and any hf_quant_config.json. No weights are needed.
"""

import argparse
import time
from collections import Counter
from pathlib import Path

import transformers

from shardwise.config import Options
from shardwise.errors import ShardwiseError
from shardwise.host import Host
from shardwise.planning.model_config import ModelConfig
from shardwise.quantization.methods.saved import METHOD


def route(folder: Path, ranks: list[int]) -> tuple[str, str]:
    """How shardwise would run the model, and why."""
    try:
        for tp in ranks:
            model = ModelConfig(folder, Options(tp=tp, devices="cpu"), Host())
            if obstacle := model.obstacle_to_decoder:
                stored = getattr(model.config, "quantization_config", None)
                return "refused" if stored and stored["quant_method"] != METHOD else "transformers' code", obstacle
            model.lay_out(model.expected_weights())
    except ShardwiseError as error:
        return "refused", str(error)
    return "optimized", ""


def transformers_accepts(folder: Path) -> bool:
    """Only the config. It may still lack the quantization method, or that method's package."""
    try:
        transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except Exception:
        return False
    return True


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--tp", type=int, nargs="+", default=[2, 3], help="the rank counts to plan for")
    parser.add_argument("--only", default="*", help="a pattern for the subfolders")
    arguments = parser.parse_args()
    transformers.logging.set_verbosity_error()
    routes, wrongly_refused = Counter(), 0
    for folder in sorted(path.parent for path in arguments.folder.glob(f"{arguments.only}/config.json")):
        start = time.perf_counter()
        (found, reason), accepted = route(folder, arguments.tp), transformers_accepts(folder)
        routes[found] += 1
        wrongly_refused += found == "refused" and accepted
        note = "" if accepted else "(transformers refuses the config) "
        print(f"{folder.name:56} {found:19} {time.perf_counter() - start:4.1f} s  {note}{reason}", flush=True)
    print(", ".join(f"{count} {found} ({count / routes.total():.0%})" for found, count in routes.most_common()))
    print(f"{wrongly_refused} refused whose config transformers accepts")


if __name__ == "__main__":
    main()
