"""Fine-tunes ViT with a new classification head on two ranks, to tell which way stripes run.

python examples/vit_classification.py out
"""

import argparse

import torch
from transformers import TrainingArguments

import shardwise as sw

parser = argparse.ArgumentParser()
parser.add_argument("folder")
parser.add_argument("--model", default="google/vit-base-patch16-224")
parser.add_argument("--tp", type=int, default=2)
parser.add_argument("--dp", type=int, default=1)
parser.add_argument("--learning-rate", type=float, default=1e-4)
arguments = parser.parse_args()

LABELS = ["horizontal", "vertical", "diagonal"]


def stripes(count, size, seed):
    generator = torch.Generator().manual_seed(seed)
    y, x = torch.meshgrid(torch.arange(size), torch.arange(size), indexing="ij")
    patterns = [(axis * torch.pi / 4).sin() for axis in (y, x, x + y)]
    return [
        {"pixel_values": patterns[label] + 0.3 * torch.randn(3, size, size, generator=generator), "label": label}
        for label in torch.randint(len(LABELS), (count,), generator=generator).tolist()
    ]


def accuracy(prediction):
    return {"accuracy": (prediction.predictions.argmax(-1) == prediction.label_ids).mean()}


def run():
    mesh = sw.Mesh(tp=arguments.tp, dp=arguments.dp)
    head = {"id2label": dict(enumerate(LABELS)), "label2id": {name: index for index, name in enumerate(LABELS)}}
    model = sw.load(arguments.model, mesh=mesh, config_overrides=head)
    trainer = sw.train.Trainer(
        model,
        TrainingArguments(arguments.folder, num_train_epochs=2, learning_rate=arguments.learning_rate, logging_steps=4),
        train_dataset=stripes(64, model.config.image_size, seed=0),
        eval_dataset=stripes(30, model.config.image_size, seed=1),
        compute_metrics=accuracy,
    )
    trainer.train()
    trainer.save_model()
    return trainer.evaluate()["eval_accuracy"]


print(f"Accuracy: {sw.launch(run, ranks=arguments.tp * arguments.dp)[0]:.2f}")
