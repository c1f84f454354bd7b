"""Fits an embedding model by its name, and loads the folder in sentence-transformers' ONNX back end."""

import argparse
import json
import shutil
from pathlib import Path

import numpy as np

import mod_mlir
from models.folders import open_folder
from models.hub import export_with_optimum, run_with_optimum

NAME = "sentence-transformers/all-MiniLM-L6-v2"
# It writes each folder's vectors into it, and prints their median seconds, taken in turns.
IN_SENTENCE_TRANSFORMERS = """
import json, statistics, sys, time, numpy, onnxruntime, sentence_transformers
threads, texts, *folders = sys.argv[1:]
texts, options = open(texts).read().splitlines(), onnxruntime.SessionOptions()
options.intra_op_num_threads = int(threads)
torch.set_num_threads(1)
settings = {"backend": "onnx", "model_kwargs": {"session_options": options, "export": False}}
models = [sentence_transformers.SentenceTransformer(each, **settings) for each in folders]
def measure(folder, model):
    time.sleep(0.1)
    start = time.perf_counter()
    numpy.save(f"{folder}.npy", model.encode(texts))
    return time.perf_counter() - start
rounds = [list(map(measure, folders, models)) for _ in range(5)]
print(json.dumps([statistics.median(each) for each in zip(*rounds)]))
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with sst2_train.tsv and sst2_dev.tsv")
    parser.add_argument("--keep", type=Path, help="a folder for the models, which are then used again")
    parser.add_argument("--flops", type=float, default=0.6)
    parser.add_argument("--minutes", type=float, default=1.5)
    parser.add_argument("--threads", type=int, default=2)
    args = parser.parse_args()
    with open_folder(args.keep) as folder:
        original, fitted, texts = folder / "original", folder / "fitted", folder / "texts.txt"
        if not fitted.exists():
            budget = {"flops": args.flops, "minutes": args.minutes, "threads": args.threads}
            mod_mlir.fit(NAME, fitted, data=args.data / "sst2_train.tsv", column="1", **budget)
        if not original.exists():  # As that back end would export it.
            shutil.copytree(fitted, original, ignore=shutil.ignore_patterns("onnx"))
            export_with_optimum(NAME, "feature-extraction", original / "onnx")
        rows = [row.partition("\t")[0] for row in (args.data / "sst2_dev.tsv").read_text().splitlines()]
        texts.write_text("\n".join(rows))
        printed = run_with_optimum(IN_SENTENCE_TRANSFORMERS, str(args.threads), texts, original, fitted)
        seconds = json.loads(printed.splitlines()[-1])
        dense, theirs = (np.load(f"{each}.npy") for each in (original, fitted))
        error = np.abs(mod_mlir.from_pretrained(fitted, threads=args.threads).encode(rows) - theirs).max(1)
        print(f"There, {len(rows)} sentences take {seconds[0]:.2f} s, and fitted {seconds[1]:.2f} s")
        print(
            f"That is {seconds[0] / seconds[1]:.2f}x as fast, at a mean cosine of {(dense * theirs).sum(1).mean():.3f}"
        )
        print(f"{(error < 1e-4).sum()} vectors are within 1e-4 of ours, and all are within {error.max():.0e}")


if __name__ == "__main__":
    main()
