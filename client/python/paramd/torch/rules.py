"""One optimizer for each of the server's rules. `Optimizer` describes their `options`."""

from typing import Any, Literal

from paramd.torch._names import Params
from paramd.torch.optimizer import Optimizer


class Adan(Optimizer):
    """Adan (arXiv:2208.06677), with the arguments of its authors' code."""

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        betas: tuple[float, float, float] = (0.98, 0.92, 0.99),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        max_grad_norm: float = 0.0,
        no_prox: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(
            "adan",
            params,
            lr,
            betas=betas,
            eps=eps,
            weight_decay=weight_decay,
            max_grad_norm=max_grad_norm,
            no_prox=no_prox,
            **options,
        )


class AdaBound(Optimizer):
    """AdaBound (arXiv:1902.09843), as in the `adabound` package. `decoupled=True` is AdaBoundW."""

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        final_lr: float = 0.1,
        gamma: float = 1e-3,
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        amsbound: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(
            "adabound",
            params,
            lr,
            betas=betas,
            final_lr=final_lr,
            gamma=gamma,
            eps=eps,
            weight_decay=weight_decay,
            amsbound=amsbound,
            **options,
        )


class QHM(Optimizer):
    """Quasi-hyperbolic momentum (arXiv:1810.06801), as in `qhoptim`. Set `momentum`."""

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        momentum: float = 0.0,
        nu: float = 0.7,
        weight_decay: float = 0.0,
        weight_decay_type: Literal["grad", "direct"] = "grad",
        **options: Any,
    ) -> None:
        super().__init__(
            "qhm",
            params,
            lr,
            momentum=momentum,
            nu=nu,
            weight_decay=weight_decay,
            weight_decay_type=weight_decay_type,
            **options,
        )


class Adam(Optimizer):
    """As `torch.optim.Adam`."""

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(
            "adam",
            params,
            lr,
            betas=betas,
            eps=eps,
            weight_decay=weight_decay,
            amsgrad=amsgrad,
            **options,
        )


class AdamW(Optimizer):
    """As `torch.optim.AdamW`."""

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(
            "adamw",
            params,
            lr,
            betas=betas,
            eps=eps,
            weight_decay=weight_decay,
            amsgrad=amsgrad,
            **options,
        )


class LAMB(Optimizer):
    """LAMB (arXiv:1904.00962), with the weight norm capped at `max_weight_norm`."""

    def __init__(
        self,
        params: Params,
        lr: float = 0.1,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0.0,
        max_weight_norm: float = 10.0,
        bias_correction: bool = True,
        **options: Any,
    ) -> None:
        super().__init__(
            "lamb",
            params,
            lr,
            betas=betas,
            eps=eps,
            weight_decay=weight_decay,
            max_weight_norm=max_weight_norm,
            bias_correction=bias_correction,
            **options,
        )


class SGD(Optimizer):
    """As `torch.optim.SGD`."""

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        momentum: float = 0.0,
        dampening: float = 0.0,
        weight_decay: float = 0.0,
        nesterov: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(
            "sgd",
            params,
            lr,
            momentum=momentum,
            dampening=dampening,
            weight_decay=weight_decay,
            nesterov=nesterov,
            **options,
        )


class Adagrad(Optimizer):
    """As `torch.optim.Adagrad`, but `lr_decay` must be 0: use a schedule."""

    def __init__(
        self,
        params: Params,
        lr: float = 1e-2,
        lr_decay: float = 0.0,
        weight_decay: float = 0.0,
        initial_accumulator_value: float = 0.0,
        eps: float = 1e-10,
        **options: Any,
    ) -> None:
        super().__init__(
            "adagrad",
            params,
            lr,
            lr_decay=lr_decay,
            weight_decay=weight_decay,
            initial_accumulator_value=initial_accumulator_value,
            eps=eps,
            **options,
        )


class RowwiseAdagrad(Optimizer):
    """Adagrad with one float of state for each row, as in FBGEMM."""

    def __init__(
        self,
        params: Params,
        lr: float = 1e-2,
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        decoupled: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(
            "rowwise_adagrad",
            params,
            lr,
            eps=eps,
            weight_decay=weight_decay,
            decoupled=decoupled,
            **options,
        )


class RMSprop(Optimizer):
    """As `torch.optim.RMSprop`."""

    def __init__(
        self,
        params: Params,
        lr: float = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        momentum: float = 0.0,
        centered: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(
            "rmsprop",
            params,
            lr,
            alpha=alpha,
            eps=eps,
            weight_decay=weight_decay,
            momentum=momentum,
            centered=centered,
            **options,
        )


class Lion(Optimizer):
    """Lion (arXiv:2302.06675), with the arguments of its authors' code."""

    def __init__(
        self,
        params: Params,
        lr: float = 1e-4,
        betas: tuple[float, float] = (0.9, 0.99),
        weight_decay: float = 0.0,
        **options: Any,
    ) -> None:
        super().__init__("lion", params, lr, betas=betas, weight_decay=weight_decay, **options)


class Ftrl(Optimizer):
    """FTRL-Proximal, as `keras.optimizers.Ftrl`.

    Its weights grow and shrink with the rate. Under a schedule, set `multiply_linear_by_lr`.
    """

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        learning_rate_power: float = -0.5,
        initial_accumulator_value: float = 0.1,
        l1_regularization_strength: float = 0.0,
        l2_regularization_strength: float = 0.0,
        l2_shrinkage_regularization_strength: float = 0.0,
        beta: float = 0.0,
        weight_decay: float = 0.0,
        multiply_linear_by_lr: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(
            "ftrl",
            params,
            lr,
            learning_rate_power=learning_rate_power,
            initial_accumulator_value=initial_accumulator_value,
            l1_regularization_strength=l1_regularization_strength,
            l2_regularization_strength=l2_regularization_strength,
            l2_shrinkage_regularization_strength=l2_shrinkage_regularization_strength,
            beta=beta,
            weight_decay=weight_decay,
            multiply_linear_by_lr=multiply_linear_by_lr,
            **options,
        )
