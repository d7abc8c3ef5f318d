"""Many machines: Ray tasks that each run a command in a sandbox. Every node needs the wheel.

RAY_USAGE_STATS_ENABLED=0 python3 ray_tasks.py
"""

import ray
import stockade


@ray.remote
def evaluate(expression: str) -> str:
    # Each Ray worker keeps its own warm server between tasks.
    argv = ["python3", "-c", f"print({expression})"]
    result = stockade.run(argv, policy={"extends": ["strict"]}, timeout=10, text=True)
    error = result.stderr.strip().rpartition("\n")[2]
    return f"status {result.returncode}: {result.stdout.strip() or error}"


if __name__ == "__main__":
    ray.init(include_dashboard=False)
    expressions = [f"{number} ** 10" for number in range(8)] + ["open('file', 'w')"]
    answers = ray.get([evaluate.remote(it) for it in expressions])
    for expression, answer in zip(expressions, answers, strict=True):
        print(f"{expression} -> {answer}")
