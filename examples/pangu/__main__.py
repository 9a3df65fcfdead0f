"""Train a PanGu-style model on a text file, or generate text from its checkpoint.

    python -m examples.pangu train book.txt --checkpoint run
    torchrun --standalone --nproc-per-node 4 -m examples.pangu train book.txt --checkpoint run \\
        --model-parallel 2 --resume
    python -m examples.pangu generate "Once upon" --checkpoint run
"""

import argparse
import json
import os
import sys
from dataclasses import asdict, replace
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

import dy2st
import dy2st.distributed
from sot.writing import replacing

from .generation import generate
from .model import Config
from .progress import Progress
from .text import Corpus, decode, encode
from .training import PipelineTrainer, Trainer, make_model

_SIZES = ("width", "layers", "heads", "context")
_RATE = 3e-3


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def location(text: str) -> Path:
    return Path(text).expanduser()


def parse(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "pangu", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    commands = parser.add_subparsers(required=True)
    option = (command := commands.add_parser("train")).add_argument
    command.set_defaults(run=train)
    option("text", type=location, help="blank lines divide it into documents")
    option(
        "--checkpoint", type=location, required=True, help="a directory that every rank can reach"
    )
    option("--resume", action="store_true", help="go on from it, with the sizes that it has")
    option("--steps", type=positive, default=300, help="the step to stop at")
    option("--save-every", type=positive, default=100)
    option("--batch", type=positive, default=8, help="rows in a step, over all ranks")
    option("--rate", type=float, help=f"by default {_RATE}, or the checkpoint's")
    for name in _SIZES:
        option(f"--{name}", type=positive, default=getattr(Config, name))
    option("--experts", type=positive, default=0, help="use a mixture of this many experts")
    option("--recompute", action="store_true", help="compute each block again in backward")
    option("--model-parallel", type=positive, default=1, help="the other ranks split the batch")
    option("--pipeline", type=positive, metavar="MICROBATCHES", help="make each rank a stage")
    option = (command := commands.add_parser("generate")).add_argument
    command.set_defaults(run=write)
    option("prompt")
    option("--checkpoint", type=location, required=True)
    option("--tokens", type=positive, default=200)
    option("--temperature", type=float, default=0.8, help="0 takes the likeliest token")
    option("--seed", type=int, default=0)
    return parser.parse_args(arguments)


def require(holds: object, message: str) -> None:
    if not holds:
        raise ValueError(message)


def saved_config(directory: Path) -> Config:
    path = directory / "config.json"
    require(path.is_file(), f"{directory} holds no checkpoint of this example.")
    try:
        values = json.loads(path.read_bytes())
        require(set(values) == set(asdict(Config())), "it has other entries")
        return Config(**values)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{path} is damaged, or not this example's: {error}.") from None


def make_trainer(options: argparse.Namespace, config: Config, device: torch.device):
    ranks, split = dist.get_world_size() if dist.is_initialized() else 1, options.model_parallel
    require(config.width % config.heads == 0, "--heads must divide --width.")
    if options.pipeline:
        require(split == 1, "--pipeline cannot be combined with --model-parallel.")
        require(2 <= ranks <= config.layers, "--pipeline needs 2 to --layers ranks, from torchrun.")
        require(options.pipeline >= ranks, "--pipeline needs a microbatch for each rank.")
        require(options.batch % options.pipeline == 0, "--pipeline must divide --batch.")
        return PipelineTrainer(make_model(config, device), _RATE, options.pipeline)
    for name, count in (
        ("the ranks", ranks),
        ("--heads", config.heads),
        ("--experts", config.experts),
    ):
        require(count % split == 0, f"--model-parallel must divide {name}, here {count}.")
    require(options.batch % (ranks // split) == 0, f"{ranks // split} ranks must divide --batch.")
    mesh = init_device_mesh(device.type, (ranks // split, split)) if ranks > 1 else None
    return Trainer(make_model(config, device), _RATE, mesh)


def train(options: argparse.Namespace, device: torch.device) -> None:
    directory, is_first = options.checkpoint, not dist.is_initialized() or dist.get_rank() == 0
    if options.resume:
        config = saved_config(directory)
    else:
        is_taken = any(directory.glob("checkpoint-*/.metadata"))
        require(not is_taken, f"{directory} holds a checkpoint. Add --resume, or name another.")
        if (directory / "config.json").exists():
            saved_config(directory)  # Only what an unfinished run has left may be replaced.
        config = Config(**{name: getattr(options, name) for name in (*_SIZES, "experts")})
    corpus = Corpus(options.text, config.context)
    trainer = make_trainer(options, replace(config, recompute=options.recompute), device)
    done = trainer.static.load(directory)["step"] if options.resume else 0
    if options.rate is not None:
        require(options.rate >= 0, "--rate must not be negative.")
        trainer.static.optimizer.param_groups[0]["lr"] = options.rate
    require(done < options.steps, f"The checkpoint is at step {done} already. Raise --steps.")
    if is_first and not options.resume:
        directory.mkdir(parents=True, exist_ok=True)
        with replacing(directory / "config.json") as file:
            file.write(json.dumps(asdict(config)).encode())
    progress = Progress(options.steps, done, is_first)
    for step in range(done + 1, options.steps + 1):
        loss = trainer.step(*[part.to(device) for part in corpus.batch(step, options.batch)]).item()
        progress.advance(f"loss {loss:.4f}")
        if step % options.save_every == 0 or step == options.steps:
            trainer.static.save(directory, {"step": step})
    if is_first:
        print(f"Step {options.steps} has loss {loss:.4f}, and is saved in {directory}.")


def write(options: argparse.Namespace, device: torch.device) -> None:
    require(options.prompt, "The prompt is empty.")
    require(options.temperature >= 0, "--temperature must not be negative.")
    model = make_model(replace(saved_config(options.checkpoint), cache_rows=1), device)
    dy2st.distributed.to_static(model).load(options.checkpoint)
    if dist.is_initialized() and dist.get_rank():
        return
    torch.manual_seed(options.seed)
    tokens, progress = encode(os.fsencode(options.prompt)).tolist(), Progress(options.tokens)
    for token in generate(dy2st.to_static(model), tokens, options.tokens, options.temperature):
        tokens.append(token)
        progress.advance()
    print(decode(tokens))


def main(arguments: list[str] | None = None) -> None:
    options, device = parse(arguments), torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        torch.cuda.set_device(device)
    is_launched = "WORLD_SIZE" in os.environ  # by torchrun
    if is_launched:
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    try:
        options.run(options, device)
    except (OSError, ValueError, dy2st.distributed.CheckpointError) as error:
        sys.exit(f"pangu: {error}")
    finally:
        if is_launched:
            dist.destroy_process_group()


if __name__ == "__main__":
    main()
