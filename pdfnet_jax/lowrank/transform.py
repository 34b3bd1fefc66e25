"""The feature transform T, which makes background features low-rank (Shen and Wu, CVPR 2012)."""

from functools import partial

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float


@partial(jax.jit, static_argnames=("gamma", "learning_rate", "step_count"))
def learn_transform(
    backgrounds: Float[ArrayLike, "k d n"],
    *,
    gamma: float = 1.0,
    learning_rate: float = 0.01,
    step_count: int = 100,
) -> Float[Array, "d d"]:
    """Learn T by projected gradient descent from the identity (equations 1-3).

    The loss is `mean_k nuclear_norm(T B_k) - gamma * nuclear_norm(T)`, and the spectral norm of T
    is constrained to 1.

    Args:
        backgrounds: The feature matrix B_k of each image, with zeros in the columns of salient
            superpixels.
        gamma: The weight of the term that keeps T from losing rank.
        learning_rate: The step size alpha.
        step_count: The number of gradient steps.

    Returns:
        The iterate with the lowest loss.
    """
    # If B' = Q R, then T B has the singular values of T R', which is a much smaller matrix.
    factors = jnp.linalg.qr(jnp.asarray(backgrounds).mT, mode="r").mT

    def run_step(transform: Array, _: None) -> tuple[Array, tuple[Array, Array]]:
        norms, norm_gradients = jax.vmap(_compute_nuclear_norm)(transform[None] @ factors)
        regularizer, regularizer_gradient = _compute_nuclear_norm(transform)
        gradient = (norm_gradients @ factors.mT).mean(axis=0) - gamma * regularizer_gradient
        updated = transform - learning_rate * gradient
        projected = updated / jnp.linalg.norm(updated, 2)
        return projected, (norms.mean() - gamma * regularizer, transform)

    with jax.default_matmul_precision("highest"):
        identity = jnp.eye(factors.shape[1])
        _, (losses, iterates) = jax.lax.scan(run_step, identity, length=step_count + 1)
    return iterates[losses.argmin()]


def _compute_nuclear_norm(x: Float[Array, "m n"]) -> tuple[Float[Array, ""], Float[Array, "m n"]]:
    """Return the nuclear norm of `x` and its gradient U V'."""
    u, singular_values, vt = jnp.linalg.svd(x, full_matrices=False)
    return singular_values.sum(), (u * (singular_values > 1e-6 * singular_values[0])[None]) @ vt
