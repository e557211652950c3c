"""Sliding windows, sinks, experts, linear attention and NF4, in the engine and the trainer."""

from importlib.util import find_spec

from benchmarks import families
from benchmarks.gpu.bench import Bench

_SMALL = {"num_hidden_layers": 4, "vocab_size": 1024}


def check_families(bench: Bench) -> None:
    report, sizes = bench.report, _SMALL if bench.rehearsal else {}
    for kind in families.FAMILIES:
        with report.attempt(kind):
            ratio, gap, figures = families.compare(kind, bench.folder, 2, **sizes)
            report.check(f"{kind}'s logprobs", gap < 0.05, f"logprob_gap {gap:.5f}")
            report.target(f"{kind}'s step", ratio >= families.TARGET, figures)
    if not find_spec("bitsandbytes"):
        report.skip("NF4", "bitsandbytes is not installed")
        return
    with report.attempt("NF4"):
        model, scratch = bench.folder / "gemma3_text", bench.folder / "nf4"
        gap = families.seconds(model, scratch, 1, quantization="nf4")[2]
        report.check("NF4", 0 < gap < 0.5, f"logprob_gap {gap:.3f}")
