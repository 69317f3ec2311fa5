"""Times PyTorch's foreach Adan and fused Adam as gpu_benchmark.cc times paramd's rules."""

import argparse
import json
import statistics
import time
from pathlib import Path

import torch

GOLDEN = Path(__file__).resolve().parents[1] / "golden/optimizers.json"
ROUNDS = 41


class ForeachAdan:
    """PyTorch ships no Adan. This is the formula line by line, in place wherever it can be."""

    def __init__(self, weights, lr=1e-3, betas=(0.98, 0.92, 0.99), eps=1e-8):
        self.weights, self.lr, self.betas, self.eps = weights, lr, betas, eps
        self.m, self.v, self.n = ([torch.zeros_like(w) for w in weights] for _ in range(3))
        self.previous = None
        self.updates = 0

    def step(self):
        gradients = [w.grad for w in self.weights]
        beta1, beta2, beta3 = self.betas
        self.updates += 1
        c1, c2, c3 = (1 - beta**self.updates for beta in self.betas)
        if self.previous is None:
            self.previous = [g.clone() for g in gradients]

        # It holds minus the change in the gradient, then the look-ahead, then the gradient.
        scratch = self.previous
        torch._foreach_sub_(scratch, gradients)
        torch._foreach_lerp_(self.m, gradients, 1 - beta1)
        torch._foreach_mul_(self.v, beta2)
        torch._foreach_add_(self.v, scratch, alpha=beta2 - 1)
        torch._foreach_mul_(scratch, -beta2)
        torch._foreach_add_(scratch, gradients)
        torch._foreach_mul_(self.n, beta3)
        torch._foreach_addcmul_(self.n, scratch, scratch, value=1 - beta3)
        torch._foreach_copy_(scratch, gradients)

        denominators = torch._foreach_sqrt(self.n)
        torch._foreach_div_(denominators, c3**0.5)
        torch._foreach_add_(denominators, self.eps)
        torch._foreach_addcdiv_(self.weights, self.m, denominators, value=-self.lr / c1)
        torch._foreach_addcdiv_(self.weights, self.v, denominators, value=-self.lr * beta2 / c2)


def check_adan(device):
    """A rival that computed something else would prove nothing."""
    cases = json.loads(GOLDEN.read_text())["cases"]
    [case] = [case for case in cases if case["name"] == "adan_defaults"]
    weights = torch.tensor(case["w0"], dtype=torch.float32, device=device)
    optimizer = ForeachAdan([weights])
    for step in range(case["expected_steps"][-1] + 1):
        optimizer.lr = case["lr"][step]
        weights.grad = weights.new_tensor(case["grads"][step])
        optimizer.step()
    expected = weights.new_tensor(case["expected_w"][-1])
    torch.testing.assert_close(weights, expected, rtol=5e-5, atol=1e-5)


def median_milliseconds(make_optimizer, parameters, device):
    weights = torch.full((parameters,), 0.5, device=device)
    weights.grad = torch.full_like(weights, 0.01)
    optimizer = make_optimizer([weights])
    times = []
    for _ in range(1 + ROUNDS):
        began = time.perf_counter()
        optimizer.step()
        if device == "cuda":
            torch.cuda.synchronize()
        times.append(1000 * (time.perf_counter() - began))
    # The first step allocates the state.
    return statistics.median(times[1:])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--parameters", type=int, default=256_000_000)
    parser.add_argument("out", type=Path, help="the JSON file to write")
    arguments = parser.parse_args()
    check_adan(arguments.device)
    optimizers = {
        "adan": ForeachAdan,
        "adam": lambda weights: torch.optim.Adam(weights, fused=True),
    }
    times = {
        name: median_milliseconds(make, arguments.parameters, arguments.device)
        for name, make in optimizers.items()
    }
    result = {"device": arguments.device, "parameters": arguments.parameters, "ms": times}
    arguments.out.write_text(json.dumps(result))
    print(f"PyTorch {torch.__version__} on {arguments.device}")


if __name__ == "__main__":
    main()
