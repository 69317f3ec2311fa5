"""The mathematics of docs/optimizers.md in double precision, written plainly and slowly."""

import re
from collections import defaultdict

import numpy as np

_MOMENTS = {"beta1": 0.9, "beta2": 0.999, "eps": 1e-8}
DEFAULTS = {
    "sgd": {"momentum": 0, "dampening": 0, "nesterov": False},
    "keras_sgd": {"momentum": 0, "nesterov": False},
    "delayed_nesterov": {"momentum": 0.9, "delay": 1, "activation": 0},
    "qhm": {"momentum": 0, "nu": 0.7, "weight_decay_type": "grad"},
    "adagrad": {"eps": 1e-10, "initial_accumulator_value": 0},
    "rowwise_adagrad": {"eps": 1e-8, "decoupled": False},
    "adam": {**_MOMENTS, "amsgrad": False},
    "adamw": {**_MOMENTS, "amsgrad": False, "weight_decay": 0.01},
    "lamb": {**_MOMENTS, "eps": 1e-6, "bias_correction": True, "max_weight_norm": 10},
    "adan": {"beta1": 0.98, "beta2": 0.92, "beta3": 0.99, "eps": 1e-8},
    "adabound": {**_MOMENTS, "final_lr": 0.1, "gamma": 1e-3, "decay": 0},
    "rmsprop": {"alpha": 0.99, "eps": 1e-8, "momentum": 0, "centered": False},
    "lion": {"beta1": 0.9, "beta2": 0.99},
    "ftrl": {"learning_rate_power": -0.5, "initial_accumulator_value": 0.1, "beta": 0},
}
KERAS_DEFAULTS = {
    "adan": {"eps": 1e-16, "weight_decay": 0.05},
    "rmsprop": {"alpha": 0.9, "eps": 1e-7},
}


def mix(beta, average, sample):
    return beta * average + (1 - beta) * sample


class Unit:
    """A dense tensor or one row of a table. Each rule returns the new weights."""

    def __init__(self, weights, keys):
        self.w = np.array(weights, np.float64)
        self.k = keys
        self.t = 0
        self.m = self.v = self.q = self.n = self.p = self.h = 0
        self._average = 0 if keys.get("average") == "thinc" else self.w

    @property
    def average(self):
        return self._average if self.t > 0 and self.k.get("average", "none") != "none" else self.w

    def update(self, g, rate, step):
        k = self.k
        self.t += 1
        self.step = step
        self.w = getattr(self, k["type"])(k, self.w, g, rate, k["weight_decay"])
        if k.get("average") == "ema":
            self._average = mix(k.get("ema_momentum", 0.99), self._average, self.w)
            if k.get("ema_overwrite_frequency") and self.t % k["ema_overwrite_frequency"] == 0:
                self.w = self._average
        elif k.get("average") == "thinc":
            theta = min((1 + self.t) / (10 + self.t), k.get("max_decay", 0.9999))
            self._average = mix(theta, self._average, self.w)

    def moments(self, g, keep_largest=False):
        self.m = mix(self.k["beta1"], self.m, g)
        self.v = mix(self.k["beta2"], self.v, g * g)
        self.q = np.maximum(self.q, self.v) if keep_largest else self.v
        t = self.step + 1 if self.k.get("count_steps") else self.t
        return 1 - self.k["beta1"] ** t, 1 - self.k["beta2"] ** t

    def sgd(self, k, w, g, rate, decay):
        g = g + decay * w
        if k["momentum"] > 0:
            self.m = g if self.t == 1 else k["momentum"] * self.m + (1 - k["dampening"]) * g
            g = g + k["momentum"] * self.m if k["nesterov"] else self.m
        return w - rate * g

    def keras_sgd(self, k, w, g, rate, decay):
        self.m = k["momentum"] * self.m - rate * g
        move = k["momentum"] * self.m - rate * g if k["nesterov"] else self.m
        return (1 - rate * decay) * w + move

    def delayed_nesterov(self, k, w, g, rate, decay):
        g = g + decay * w
        beta, n, c = k["momentum"], k["delay"], k["activation"]
        self.h = self.h + g
        if self.t % n:
            return w - rate * (c * beta * self.m + g / n)
        self.m, self.h = beta * self.m + self.h / n, 0
        return w - rate * ((1 - c * n + c) * beta * self.m + g / n)

    def qhm(self, k, w, g, rate, decay):
        if k["weight_decay_type"] == "grad":
            g = g + decay * w
        else:
            w = (1 - rate * decay) * w
        self.m = mix(k["momentum"], self.m, g)
        return w - rate * mix(k["nu"], self.m, g)

    def adagrad(self, k, w, g, rate, decay):
        if k.get("decoupled"):
            w, decay = (1 - rate * decay) * w, 0
        g = g + decay * w
        self.h = self.h + g * g
        return w - rate * g / (np.sqrt(k["initial_accumulator_value"] + self.h) + k["eps"])

    def rowwise_adagrad(self, k, w, g, rate, decay):
        if k["decoupled"]:
            w = (1 - rate * decay) * w
        else:
            g = g + decay * w
        axes = tuple(range(1 if g.ndim > 1 else 0, g.ndim))
        self.h = self.h + np.mean(g * g, axis=axes, keepdims=True)
        return w - rate * g / (np.sqrt(self.h) + k["eps"])

    def adam(self, k, w, g, rate, decay):
        c1, c2 = self.moments(g + decay * w, k["amsgrad"])
        if k.get("eps_hat"):
            return w - rate * np.sqrt(c2) / c1 * self.m / (np.sqrt(self.q) + k["eps"])
        return w - rate * (self.m / c1) / (np.sqrt(self.q / c2) + k["eps"])

    def adamw(self, k, w, g, rate, decay):
        return self.adam(k, (1 - rate * decay) * w, g, rate, 0)

    def lamb(self, k, w, g, rate, decay):
        if k.get("decoupled"):
            w, decay = (1 - rate * decay) * w, 0
        c1, c2 = self.moments(g)
        if not k["bias_correction"]:
            c1 = c2 = 1
        u = (self.m / c1) / (np.sqrt(self.v / c2) + k["eps"]) + decay * w
        a, b = min(np.sqrt(np.sum(w * w)), k["max_weight_norm"]), np.sqrt(np.sum(u * u))
        return w - rate * (1 if a == 0 or b == 0 else a / b) * u

    def adan(self, k, w, g, rate, decay):
        keras = k.get("variant") == "keras"
        ahead = 1 - k["beta2"] if keras else k["beta2"]
        c1, c2, c3 = (1 - k[beta] ** self.t for beta in ("beta1", "beta2", "beta3"))
        d = 0 if self.t == 1 else g - self.p
        self.p = g
        self.m = mix(k["beta1"], self.m, g)
        self.v = mix(k["beta2"], self.v, d)
        self.n = mix(k["beta3"], self.n, (g + ahead * d) ** 2)
        scale = np.sqrt((self.n + k["eps"]) / c3) if keras else np.sqrt(self.n / c3) + k["eps"]
        u = (self.m / c1 + ahead * self.v / c2) / scale
        if k.get("double_decay"):
            w = (1 - rate * decay) * w
        if k.get("no_prox"):
            return (1 - rate * decay) * w - rate * u
        return (w - rate * u) / (1 + rate * decay)

    def adabound(self, k, w, g, rate, decay):
        rate = rate / (1 + k["decay"] * self.step)
        final = k["final_lr"] * rate / k["lr"]
        low = final * (1 - 1 / (k["gamma"] * self.t + 1))
        high = final * (1 + 1 / (k["gamma"] * self.t))
        c1, c2 = self.moments(g if k.get("decoupled") else g + decay * w, k.get("amsbound"))
        r = np.clip(rate * np.sqrt(c2) / c1 / (np.sqrt(self.q) + k["eps"]), low, high)
        return ((1 - decay) * w if k.get("decoupled") else w) - r * self.m

    def rmsprop(self, k, w, g, rate, decay):
        keras = k.get("variant") == "keras"
        g = g if keras else g + decay * w
        self.v = mix(k["alpha"], self.v, g * g)
        self.m = mix(k["alpha"], self.m, g) if k["centered"] else 0
        variance = np.maximum(self.v - self.m**2, 0)
        if keras:
            self.p = k["momentum"] * self.p + rate * g / np.sqrt(variance + k["eps"])
            return (1 - rate * decay) * w - self.p
        self.p = k["momentum"] * self.p + g / (np.sqrt(variance) + k["eps"])
        return w - rate * self.p

    def lion(self, k, w, g, rate, decay):
        direction = np.sign(mix(k["beta1"], self.m, g))
        self.m = mix(k["beta2"], self.m, g)
        return (1 - rate * decay) * w - rate * direction

    def ftrl(self, k, w, g, rate, decay):
        if not rate and not k.get("multiply_linear_by_lr"):
            return w
        a, b = (rate, 1) if k.get("multiply_linear_by_lr") else (1, 1 / rate)
        l1, l2, shrinkage = (
            k.get(f"{kind}_regularization_strength", 0) for kind in ("l1", "l2", "l2_shrinkage")
        )
        w = (1 - rate * decay) * w
        sums = self.h, self.h + g * g
        before, root = (
            (k["initial_accumulator_value"] + h) ** -k["learning_rate_power"] for h in sums
        )
        self.h = sums[1]
        self.m = self.m + a * (g + 2 * shrinkage * w) - b * (root - before) * w
        divisor = b * (root + k["beta"]) + 2 * a * l2
        excess = np.clip(self.m, -a * l1, a * l1) - self.m
        return np.divide(excess, divisor, out=np.array(w), where=divisor > 0)


def complete(optimizer, name):
    """The keys that apply to one tensor or table."""
    keras = KERAS_DEFAULTS[optimizer["type"]] if optimizer.get("variant") == "keras" else {}
    keys = {"weight_decay": 0, **DEFAULTS[optimizer["type"]], **keras, **optimizer}
    if any(re.search(pattern, name) for pattern in keys.get("exclude_from_weight_decay", [])):
        keys["weight_decay"] = 0
    return keys


class Model:
    """Units are keyed by (name, id), where a dense tensor's id is None."""

    def __init__(self, weights, optimizers):
        self.keys = {name: complete(optimizer, name) for name, optimizer in optimizers.items()}
        self.units = {key: Unit(value, self.keys[key[0]]) for key, value in weights.items()}

    def apply(self, gradients, rates, step):
        squares = defaultdict(float)
        for (name, _), g in gradients.items():
            squares[name] += np.sum(np.square(g, dtype=np.float64))
        whole = np.sqrt(sum(squares.values()))
        for (name, row), raw in gradients.items():
            k, g = self.keys[name], np.asarray(raw, np.float64)
            if bound := k.get("clipvalue"):
                g = np.clip(g, -bound, bound)
            elif bound := k.get("clipnorm"):
                g = g * bound / max(np.sqrt(squares[name]), bound)
            elif bound := k.get("global_clipnorm"):
                g = g * bound / max(whole, bound)
            elif bound := k.get("max_grad_norm"):
                g = g * min(1, bound / (whole + k["eps"]))
            self.units[name, row].update(g, rates[name], step)
