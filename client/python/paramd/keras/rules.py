"""One optimizer for each of the server's rules. `Optimizer` describes their `options`."""

import dataclasses
from typing import Any, Literal

import keras

from paramd.keras._rule import Builtin, Rule
from paramd.keras.optimizer import Optimizer

# The server needs an epsilon above zero, and a finite cap.
_TINY = 1e-30
_HUGE = 1e30
_MOMENTS = ("exp_avg", "exp_avg_sq")


class Adan(Optimizer):
    """Adan (arXiv:2208.06677), as its authors' code has it.

    `variant="keras"` continues a run of the Keras port, which is another algorithm. `epsilon` and
    `weight_decay` default to the variant's: 1e-8 and 0, or for the port 1e-16 and 0.05.
    """

    _TYPE = "adan"

    def __init__(
        self,
        learning_rate: Any = 0.001,
        weight_decay: float | None = None,
        beta_1: float = 0.98,
        beta_2: float = 0.92,
        beta_3: float = 0.99,
        epsilon: float | None = None,
        *,
        variant: Literal["authors", "keras"] = "authors",
        no_prox: bool = False,
        max_grad_norm: float = 0.0,
        double_decay: bool = False,
        **options: Any,
    ) -> None:
        arguments = {
            "beta_1": beta_1,
            "beta_2": beta_2,
            "beta_3": beta_3,
            "epsilon": epsilon,
            "variant": variant,
            "no_prox": no_prox,
            "max_grad_norm": max_grad_norm,
            "double_decay": double_decay,
        }
        super().__init__(learning_rate, arguments, weight_decay=weight_decay, **options)

    def _keys(self) -> dict[str, Any]:
        return super()._keys() | {"weight_decay": self.weight_decay}


class AdaBound(Optimizer):
    """AdaBound (arXiv:1902.09843), as its authors' code has it. `decoupled=True` is AdaBoundW."""

    _TYPE = "adabound"

    def __init__(
        self,
        learning_rate: Any = 0.001,
        final_lr: float = 0.1,
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        gamma: float = 0.001,
        epsilon: float = 1e-8,
        *,
        amsbound: bool = False,
        decoupled: bool = False,
        decay: float = 0.0,
        **options: Any,
    ) -> None:
        arguments = {
            "final_lr": final_lr,
            "beta_1": beta_1,
            "beta_2": beta_2,
            "gamma": gamma,
            "epsilon": epsilon,
            "amsbound": amsbound,
            "decoupled": decoupled,
            "decay": decay,
        }
        super().__init__(learning_rate, arguments, **options)


class QHM(Optimizer):
    """Quasi-hyperbolic momentum (arXiv:1810.06801), as in `qhoptim`. Set `momentum`."""

    _TYPE = "qhm"

    def __init__(
        self,
        learning_rate: Any = 0.001,
        momentum: float = 0.0,
        nu: float = 0.7,
        *,
        weight_decay_type: Literal["grad", "direct"] = "grad",
        **options: Any,
    ) -> None:
        arguments = {"momentum": momentum, "nu": nu, "weight_decay_type": weight_decay_type}
        super().__init__(learning_rate, arguments, **options)


class Adam(Optimizer):
    """As `keras.optimizers.Adam`."""

    _TYPE = "adam"

    def __init__(
        self,
        learning_rate: Any = 0.001,
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        epsilon: float = 1e-7,
        amsgrad: bool = False,
        **options: Any,
    ) -> None:
        arguments = {"beta_1": beta_1, "beta_2": beta_2, "epsilon": epsilon, "amsgrad": amsgrad}
        super().__init__(learning_rate, arguments, **options)

    def _keys(self) -> dict[str, Any]:
        return super()._keys() | {"decoupled_weight_decay": True}

    def _builtin(self) -> Builtin:
        slots = [_MOMENTS, ["max_exp_avg_sq"]] if self.amsgrad else [_MOMENTS]
        keys = {"epsilon": self.epsilon, "eps_hat": True, "count_steps": True}
        return Builtin(slots, keys=keys)


class AdamW(Adam):
    """As `keras.optimizers.AdamW`."""

    _TYPE = "adamw"

    def __init__(
        self,
        learning_rate: Any = 0.001,
        weight_decay: float = 0.004,
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        epsilon: float = 1e-7,
        amsgrad: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(
            learning_rate, beta_1, beta_2, epsilon, amsgrad, weight_decay=weight_decay, **options
        )


class Lamb(Optimizer):
    """As `keras.optimizers.Lamb`."""

    _TYPE = "lamb"

    def __init__(
        self,
        learning_rate: Any = 0.001,
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        epsilon: float = 1e-7,
        **options: Any,
    ) -> None:
        arguments = {"beta_1": beta_1, "beta_2": beta_2, "epsilon": epsilon}
        super().__init__(learning_rate, arguments, **options)

    def _keys(self) -> dict[str, Any]:
        return super()._keys() | {"max_weight_norm": _HUGE}

    def _builtin(self) -> Builtin:
        keys = {"decoupled": True, "count_steps": True}
        return Builtin([_MOMENTS], keys=keys)


class SGD(Optimizer):
    """As `keras.optimizers.SGD`."""

    _TYPE = "sgd"

    def __init__(
        self,
        learning_rate: Any = 0.01,
        momentum: float = 0.0,
        nesterov: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(learning_rate, {"momentum": momentum, "nesterov": nesterov}, **options)
        self._has_velocity = bool(momentum)

    def _keys(self) -> dict[str, Any]:
        own = {"type": "keras_sgd"} if self._has_velocity else {"nesterov": False}
        return super()._keys() | own

    def _builtin(self) -> Builtin:
        slots = [["velocity"]] if self._has_velocity else []
        return Builtin(slots, squares_gradients=False)

    def _alternative_to(self, rule: Rule) -> Rule | None:
        """A job of `sgd` or `qhm`, which take the same steps as long as the rate stays."""
        if not self._has_velocity or not 0 < self.momentum < 1:
            return None
        if not self.weight_decay:
            return dataclasses.replace(rule, keys=rule.keys | {"type": "sgd"}, builtin=None)
        # `sgd` would put the decay into the momentum.
        factor = 1 / (1 - self.momentum)
        keys = {key: value for key, value in rule.keys.items() if key != "nesterov"} | {
            "type": "qhm",
            "lr": rule.keys["lr"] * factor,
            "nu": self.momentum if self.nesterov else 1,
            "weight_decay": self.weight_decay / factor,
            "weight_decay_type": "direct",
        }
        return dataclasses.replace(rule, keys=keys, builtin=None, rate_factor=factor)


class Adagrad(Optimizer):
    """As `keras.optimizers.Adagrad`."""

    _TYPE = "adagrad"

    def __init__(
        self,
        learning_rate: Any = 0.001,
        initial_accumulator_value: float = 0.1,
        epsilon: float = 1e-7,
        **options: Any,
    ) -> None:
        arguments = {"initial_accumulator_value": initial_accumulator_value, "epsilon": epsilon}
        super().__init__(learning_rate, arguments, **options)

    def _keys(self) -> dict[str, Any]:
        # Keras's epsilon is under the root, which is the same as starting the sum that much higher.
        start = self.initial_accumulator_value + self.epsilon
        return super()._keys() | {"initial_accumulator_value": start, "epsilon": _TINY}

    def _builtin(self) -> Builtin:
        return Builtin([["sum"]], offset=self.epsilon, keys={"decoupled": True})


class RowwiseAdagrad(Optimizer):
    """Adagrad with one sum for each row of a variable."""

    _TYPE = "rowwise_adagrad"

    def __init__(
        self,
        learning_rate: Any = 0.01,
        epsilon: float = 1e-8,
        *,
        decoupled: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(learning_rate, {"epsilon": epsilon, "decoupled": decoupled}, **options)


class RMSprop(Optimizer):
    """As `keras.optimizers.RMSprop`."""

    _TYPE = "rmsprop"

    def __init__(
        self,
        learning_rate: Any = 0.001,
        rho: float = 0.9,
        momentum: float = 0.0,
        epsilon: float = 1e-7,
        centered: bool = False,
        **options: Any,
    ) -> None:
        arguments = {"rho": rho, "momentum": momentum, "epsilon": epsilon, "centered": centered}
        super().__init__(learning_rate, arguments, **options)

    def _keys(self) -> dict[str, Any]:
        return super()._keys() | {"variant": "keras"}

    def _builtin(self) -> Builtin:
        kept = {"square_avg": True, "momentum": self.momentum > 0, "grad_avg": self.centered}
        return Builtin([[slot] for slot, is_kept in kept.items() if is_kept])


class Lion(Optimizer):
    """As `keras.optimizers.Lion`."""

    _TYPE = "lion"

    def __init__(
        self,
        learning_rate: Any = 0.001,
        beta_1: float = 0.9,
        beta_2: float = 0.99,
        **options: Any,
    ) -> None:
        super().__init__(learning_rate, {"beta_1": beta_1, "beta_2": beta_2}, **options)

    def _builtin(self) -> Builtin:
        return Builtin([["exp_avg"]], squares_gradients=False)


class Ftrl(Optimizer):
    """As `keras.optimizers.Ftrl`. A rate of zero, which gives NaN there, changes nothing here."""

    _TYPE = "ftrl"

    def __init__(
        self,
        learning_rate: Any = 0.001,
        learning_rate_power: float = -0.5,
        initial_accumulator_value: float = 0.1,
        l1_regularization_strength: float = 0.0,
        l2_regularization_strength: float = 0.0,
        l2_shrinkage_regularization_strength: float = 0.0,
        beta: float = 0.0,
        **options: Any,
    ) -> None:
        arguments = {
            "learning_rate_power": learning_rate_power,
            "initial_accumulator_value": initial_accumulator_value,
            "l1_regularization_strength": l1_regularization_strength,
            "l2_regularization_strength": l2_regularization_strength,
            "l2_shrinkage_regularization_strength": l2_shrinkage_regularization_strength,
            "beta": beta,
        }
        super().__init__(learning_rate, arguments, **options)

    def _builtin(self) -> Builtin:
        return Builtin([["sum", "linear"]])


for _class in (
    *(Adan, AdaBound, QHM, Adam, AdamW, Lamb, SGD),
    *(Adagrad, RowwiseAdagrad, RMSprop, Lion, Ftrl),
):
    keras.saving.register_keras_serializable("paramd")(_class)
