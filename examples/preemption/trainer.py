"""A trainer that can be killed at any moment. Run it again, and it collects every result.

    python examples/preemption/trainer.py run-17

It remembers nothing but the job's name. Each call has a key, so the second time round it finds the
sandbox or the process that the first time made, and nothing runs twice.
"""

import argparse
import asyncio
import json
from pathlib import Path

import dsec

AGENT = Path(__file__).with_name("agent.py")


async def rollout(box: dsec.AsyncSandbox, steps: int, thinking_time: float) -> float:
    await box.upload(AGENT, "/agent.py", key="install")
    agent = await box.start(["python3", "/agent.py", str(steps), str(thinking_time)], key="agent")
    print(f"{box.id} is at work", flush=True)
    result = await agent.wait()
    return float(result.ok and json.loads(result.stdout)["answer"] == steps * (steps + 1) // 2)


async def main(job: str, rollouts: int, steps: int, thinking_time: float, out: Path) -> None:
    async with dsec.AsyncClient() as client:
        if not out.exists():
            # The idle timeout is how long the trainer may stay away.
            boxes = await client.create_many(rollouts, job=job, key=job, memory_mb=128, idle_timeout=24 * 3600)
            scores = await asyncio.gather(*(rollout(box, steps, thinking_time) for box in boxes))
            # The scores are saved whole before the sandboxes go, so there is no moment at which both are missing.
            partial = out.with_suffix(".partial")
            partial.write_text(json.dumps({box.id: score for box, score in zip(boxes, scores, strict=True)}))
            partial.replace(out)
        await client.job(job).destroy()
    print(f"Scores: {list(json.loads(out.read_text()).values())}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Run a job's rollouts, or return to them.")
    parser.add_argument("job")
    parser.add_argument("--rollouts", type=int, default=8)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--thinking-time", type=float, default=0.5)
    args = parser.parse_args()
    asyncio.run(main(args.job, args.rollouts, args.steps, args.thinking_time, Path(f"{args.job}.json")))
