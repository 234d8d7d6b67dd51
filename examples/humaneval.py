"""Judge solutions to HumanEval's problems with function calls.

    python examples/humaneval.py HumanEval.jsonl.gz [--samples samples.jsonl]

Each line of the samples has a "task_id" and a "completion". Without them the judge checks itself:
every reference solution must pass, and a broken form of each must fail.
"""

import argparse
import asyncio
import gzip
import json
import secrets
import time
from collections import Counter
from pathlib import Path

import dsec

Record = dict[str, str]

# Bodies that go wrong in the ways that a model's do.
MISTAKES = [
    "    return None\n",
    "    return undefined_name\n",
    "    return (\n",
    "    import sys; sys.exit(0)\n",
]


def read(path: Path) -> list[Record]:
    data = path.read_bytes()
    text = (gzip.decompress(data) if path.suffix == ".gz" else data).decode("utf-8-sig")
    return [json.loads(line) for line in text.split("\n") if line.strip()]


async def judge(client: dsec.AsyncClient, problem: Record, completion: str) -> str:
    """Return "passed", "failed", "timeout", "oom", or "masked" if the platform failed."""
    # Exit status 0 is not enough, since a solution can exit before the tests have run.
    proof = secrets.token_hex(8)
    code = f"{problem['prompt']}{completion}\n{problem['test']}\ncheck({problem['entry_point']})\nprint('{proof}')\n"
    try:
        result = await client.call("python", code, timeout=5)
    except dsec.PlatformError as error:
        print(f"{problem['task_id']} is masked: {error}")
        return "masked"
    if result.outcome in ("timeout", "oom"):
        return result.outcome
    return "passed" if result.ok and proof in result.text else "failed"


async def judge_all(label: str, samples: list[tuple[Record, str]], concurrency: int) -> Counter[str]:
    turns = asyncio.Semaphore(concurrency)
    started = time.monotonic()
    async with dsec.AsyncClient() as client:

        async def in_turn(problem: Record, completion: str) -> str:
            async with turns:
                return await judge(client, problem, completion)

        verdicts = Counter(await asyncio.gather(*(in_turn(*sample) for sample in samples)))
    counts = ", ".join(f"{count} {verdict}" for verdict, count in verdicts.most_common())
    print(f"{label}: {counts} in {time.monotonic() - started:.1f} s")
    return verdicts


async def main(problems: list[Record], samples: list[Record] | None, concurrency: int) -> None:
    if samples is not None:
        by_id = {problem["task_id"]: problem for problem in problems}
        await judge_all("Samples", [(by_id[s["task_id"]], s["completion"]) for s in samples], concurrency)
        return
    references = [(problem, problem["canonical_solution"]) for problem in problems]
    broken = [(problem, MISTAKES[i % len(MISTAKES)]) for i, problem in enumerate(problems)]
    passed = (await judge_all("Reference solutions", references, concurrency))["passed"]
    failed = (await judge_all("Broken solutions", broken, concurrency))["failed"]
    if not passed == failed == len(problems):
        raise SystemExit("Some verdicts are wrong.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Judge solutions to HumanEval's problems.")
    parser.add_argument("problems", type=Path, help="HumanEval.jsonl.gz, from openai/human-eval")
    parser.add_argument("--samples", type=Path)
    parser.add_argument("--concurrency", type=int, default=128)
    args = parser.parse_args()
    asyncio.run(main(read(args.problems), read(args.samples) if args.samples else None, args.concurrency))
