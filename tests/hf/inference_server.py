"""Answers the three requests that the GRPO recipe makes of `vllm serve`, with transformers.

It takes that command's arguments. vLLM itself needs a GPU, or a build of its own for the CPU.
"""

import argparse
import json
from http.server import BaseHTTPRequestHandler, HTTPServer

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer


class Model:
    def __init__(self, name):
        self.weights = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        self.tokenizer = AutoTokenizer.from_pretrained(name)

    def collective_rpc(self, method, kwargs):
        assert method == "reload_weights"
        loaded = AutoModelForCausalLM.from_pretrained(kwargs["weights_path"])
        self.weights.load_state_dict(loaded.state_dict())
        return {"results": [None]}

    def reset_prefix_cache(self):
        return {"success": True}

    def completions(self, prompt, max_tokens, return_token_ids, n=1, logprobs=None):
        torch.manual_seed(sum(prompt))  # so the answers do not depend on which rank asks first
        done = self.weights.generate(
            torch.tensor([prompt] * n),
            attention_mask=torch.ones(n, len(prompt)),
            max_new_tokens=max_tokens,
            do_sample=True,
            top_k=0,
            return_dict_in_generate=True,
            output_logits=True,
        )
        new = done.sequences[:, len(prompt) :]
        chances = torch.stack(done.logits, 1).log_softmax(2).gather(2, new[..., None])[..., 0]
        return {"choices": list(map(self._choice, new.tolist(), chances.tolist()))}

    def _choice(self, tokens, chances):
        end = self.tokenizer.eos_token_id
        tokens = tokens[: tokens.index(end) + 1] if end in tokens else tokens
        return {
            "text": self.tokenizer.decode(tokens, skip_special_tokens=True),
            "token_ids": tokens,
            "logprobs": {"token_logprobs": chances[: len(tokens)]},
        }


class Handler(BaseHTTPRequestHandler):
    def log_request(self, *_):
        pass

    def do_GET(self):
        self.send_response(200 if self.path == "/health" else 404)
        self.end_headers()

    def do_POST(self):
        model = self.server.model
        answer = {
            "/v1/completions": model.completions,
            "/collective_rpc": model.collective_rpc,
            "/reset_prefix_cache": model.reset_prefix_cache,
        }[self.path]
        reply = answer(**json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(reply).encode())


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("command", choices=["serve"])
    parser.add_argument("model")
    parser.add_argument("--generation-config", choices=["vllm"], required=True)
    parser.add_argument("--host", required=True)
    parser.add_argument("--port", type=int, required=True)
    args = parser.parse_args()
    torch.set_num_threads(1)
    server = HTTPServer((args.host, args.port), Handler)
    server.model = Model(args.model)
    server.serve_forever()
