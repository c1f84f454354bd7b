"""Times a layer of 8 experts with 2 active for each token, beside a dense MLP of the same FLOPs."""

import argparse
import tempfile
from pathlib import Path

import numpy as np

import mod_mlir
from measure.timing import Run, time_in_turns
from transformer import Config, Transformer, make_inputs, write

WIDTH, HIDDEN, EXPERTS, ACTIVE = 768, 3072, 8, 2


class Mixtral(Transformer):
    """Each token chooses its experts, and looks their matrices up, as transformers exports it."""

    def mlp(self, x: str) -> str:
        g, rows = self.g, self.g.Reshape(x, [-1, WIDTH])
        gates = g.TopK(g.Softmax(g.linear(rows, WIDTH, EXPERTS)), [ACTIVE])
        g.nodes[-1].output.append("experts")
        chosen, copies = g.Reshape("experts", [-1]), g.Reshape(g.Tile(rows, [1, ACTIVE]), [-1, 1, WIDTH])
        up, down = g.weight(EXPERTS, WIDTH, HIDDEN, scale=0.03), g.weight(EXPERTS, HIDDEN, WIDTH, scale=0.03)
        y = g.MatMul(g.Gelu(g.MatMul(copies, g.Gather(up, chosen)), approximate="tanh"), g.Gather(down, chosen))
        y = g.Mul(g.Reshape(y, [-1, ACTIVE, WIDTH]), g.Unsqueeze(gates, [2]))
        return str(g.Reshape(g.ReduceSum(y, [1], keepdims=0), g.Shape(x)))


def time_layer(path: Path, length: int, threads: int, samples: list[float]) -> Run:
    """Adds the milliseconds of the launches between the block's second norm and the model's last."""
    model, feed = mod_mlir.compile(path, threads=threads), make_inputs([length])
    feed["input_ids"] = np.random.default_rng(0).integers(0, 4096, (1, length))

    def run() -> None:
        launches = model.profile(**feed)
        norms = [i for i, each in enumerate(launches) if each.node.startswith("LayerNormalization")]
        samples.append(1e3 * sum(each.seconds for each in launches[norms[1] + 1 : norms[2]]))

    return run


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--length", type=int, default=1024)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=15)
    args = parser.parse_args()

    def configure(hidden: int) -> Config:
        return Config(layers=1, heads=WIDTH // 64, head_size=64, hidden=hidden, vocabulary=4096, positions=args.length)

    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        paths = {
            f"Dense, {ACTIVE * HIDDEN} wide": write(configure(ACTIVE * HIDDEN), folder / "dense.onnx"),
            "Tokens choose, as in Mixtral": write(configure(HIDDEN), folder / "mixtral.onnx", Mixtral),
            "Experts choose": folder / "experts.onnx",
        }
        one = write(configure(HIDDEN), folder / "one.onnx")
        mod_mlir.add_experts(one, paths["Experts choose"], experts=EXPERTS, capacity=f"{ACTIVE}/{EXPERTS}")
        samples: dict[str, list[float]] = {name: [] for name in paths}
        runs = {name: time_layer(path, args.length, args.threads, samples[name]) for name, path in paths.items()}
        time_in_turns(runs, args.rounds)
    times = {name: float(np.median(each)) for name, each in samples.items()}
    print("| Layer | ms | Over dense |\n|---|--:|--:|")
    for name, milliseconds in times.items():
        print(f"| {name} | {milliseconds:.1f} | {milliseconds / next(iter(times.values())):.2f} |")


if __name__ == "__main__":
    main()
