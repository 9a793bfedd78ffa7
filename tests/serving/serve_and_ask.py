"""Start `serve --execute`, send it questions with `ask`, and stop it. usage: serve_and_ask.py MODEL IMAGE..."""

import json
import subprocess
import sys

from tests.support.running import PROGRAM, succeed
from tests.support.vllm import free_port, wait_until_healthy

model, *images = sys.argv[1:]
port = free_port()
options = ["--port", str(port), "--dtype", "float32", "--max_model_len", "256", "--max_images", "2", "--json"]
on_the_cpu = ["--enforce-eager", "--max-num-seqs", "4", "--kv-cache-memory-bytes", "16777216"]
on_the_cpu += ["--kernel-config", '{"enable_jit_warmup": false}']
server = subprocess.Popen(
    [*PROGRAM, "serve", model, "--execute", *options, "--", *on_the_cpu], stdout=subprocess.PIPE
)
try:
    wait_until_healthy(url := f"http://127.0.0.1:{port}", lambda: server.poll() is None)
    question = {"endpoint": url, "model_name_or_path": model, "question": "the cell", "max_completion_length": 12}
    answers = [succeed("ask", **question, image=images[:count] or None).json for count in range(len(images) + 1)]
finally:
    server.terminate()
    server_output = server.communicate()[0]
print(json.dumps({"answers": answers, "status": server.returncode, "serve": json.loads(server_output)}))
