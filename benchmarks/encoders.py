"""Measures BERT and ViT through `shardwise.load`, beside transformers and ONNX Runtime. See docs/performance.md.

ONNX Runtime is measured if `--onnx` names a folder for its files. It needs the packages onnxruntime and onnx.
"""

import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from statistics import median

import torch
import transformers
from flags import parser_for
from pairs import interleave, report

import shardwise as sw

BATCH, TOKENS = 8, 128
BERT = "google-bert/bert-base-uncased"
MODELS = {
    "bert": (BERT, "BertModel"),
    "bert-logits": (BERT, "BertForMaskedLM"),
    "vit": ("google/vit-base-patch16-224", "ViTForImageClassification"),
}


def inputs_of(name):
    if name == BERT:
        text = (Path(__file__).parent.parent / "docs/guides/any-model.md").read_text()
        ids = transformers.AutoTokenizer.from_pretrained(name)(
            text, max_length=TOKENS, truncation=True, return_overflowing_tokens=True
        ).input_ids
        return torch.tensor(ids[:BATCH])
    coarse = torch.rand(BATCH, 3, 14, 14, generator=torch.Generator().manual_seed(0))
    return torch.nn.functional.interpolate(2 * coarse - 1, 224, mode="bicubic")


class FirstOutput(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, inputs):
        return self.model(inputs)[0]


def onnx_runners(model, inputs, path):
    import onnxruntime
    from onnxruntime.quantization import quantize_dynamic

    paths = {"float32": path.with_suffix(".onnx"), "int8": path.with_suffix(".int8.onnx")}
    if not paths["int8"].exists():
        torch.onnx.export(FirstOutput(model).eval(), (inputs,), paths["float32"], input_names=["inputs"], dynamo=False)
        quantize_dynamic(paths["float32"], paths["int8"], op_types_to_quantize=["MatMul"], per_channel=True)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 2

    def run(session, inputs):
        return torch.from_numpy(session.run(None, {"inputs": inputs.numpy()})[0])

    return {
        f"ONNX Runtime, {kind}": partial(run, onnxruntime.InferenceSession(each, options))
        for kind, each in paths.items()
    }


def per_second(count, run, *arguments):
    started = time.perf_counter()
    run(*arguments)
    return count / (time.perf_counter() - started)


@torch.no_grad()
def speed(which, rounds, ranks, onnx):
    name, model_class = MODELS[which]
    theirs, inputs = getattr(transformers, model_class).from_pretrained(name), inputs_of(name)
    runners = {"transformers": FirstOutput(theirs)} | (onnx_runners(theirs, inputs, onnx / which) if onnx else {})
    with ExitStack() as stack:
        for tp, kind in ((tp, kind) for tp in ranks for kind in (None, "int8")):
            ours = stack.enter_context(sw.load(name, model_class=model_class, tp=tp, threads=2 // tp, quantize=kind))
            runners[f"shardwise at tp={tp}, {kind or 'float32'}"] = FirstOutput(ours).forward
        outputs = {label: run(inputs).double() for label, run in runners.items()}
        speeds = interleave({label: partial(per_second, BATCH, run, inputs) for label, run in runners.items()}, rounds)
    for label in list(runners)[1:]:
        by_item = torch.cosine_similarity(outputs[label].flatten(1), outputs["transformers"].flatten(1))
        report(f"{which}, {label} (least cosine {by_item.min():.5f})", speeds[label], speeds["transformers"], "items/s")
    print(f"{which}: its products alone would allow {limit(theirs, inputs):.3g} items/s in float32")


def limit(model, inputs):
    """If every linear layer ran at the best rate that oneDNN or torch reaches on one large product."""
    operations = []
    for each in (each for each in model.modules() if isinstance(each, torch.nn.Linear)):
        each.register_forward_hook(lambda layer, _, out: operations.append(2 * out.numel() * layer.in_features))
    model(inputs)
    x = torch.randn(2048, 2048)
    products = [partial(torch.mm, x, x), partial(torch.ops.mkldnn._linear_pointwise, x, x, None, "none", [], "")]
    return max(per_second(2 * 2048**3, each) for each in products * 5) * BATCH / sum(operations)


def padding(rounds):
    """The embedder on texts of 64 to 128 tokens, beside the same batch with no padding left out."""
    rows = [row[: 64 + 2 * index].tolist() for index, row in enumerate(inputs_of(BERT).repeat(4, 1))]
    skipping, plain = (sw.LLM(BERT, tp=1, threads=2) for _ in range(2))
    plain._model._runner.keywords.clear()
    measures = {each: partial(per_second, len(rows), each.embed, rows) for each in (skipping, plain)}
    interleave(measures, 1)
    padded = 1 - median(map(len, rows)) / len(rows[-1])
    report(f"embeddings with {padded:.0%} of padding left out", *interleave(measures, rounds).values(), "texts/s")
    for each in (skipping, plain):
        each.close()


if __name__ == "__main__":
    parser = parser_for(__doc__, {"only": [*MODELS, "padding"]})
    parser.add_argument("--tp", nargs="+", type=int, choices=[1, 2], default=[2])
    parser.add_argument("--onnx", type=Path)
    arguments = parser.parse_args()
    torch.set_num_threads(2)
    for each in arguments.only:
        padding(arguments.pairs) if each == "padding" else speed(each, arguments.pairs, arguments.tp, arguments.onnx)
