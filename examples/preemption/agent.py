"""An agent loop that runs inside its sandbox, so it goes on while the trainer is away.

A real one would ask a model for each action, over a network grant. This one adds up the numbers from
1 to STEPS, an action at a time, so a step that was lost or repeated would show in its answer.
"""

import json
import subprocess
import sys
import time
from pathlib import Path

steps, thinking_time = int(sys.argv[1]), float(sys.argv[2])
for step in range(1, steps + 1):
    time.sleep(thinking_time)
    subprocess.run(f"echo {step} >> /tmp/steps", shell=True, check=True)
print(json.dumps({"answer": sum(map(int, Path("/tmp/steps").read_text().split()))}))
