"""Matrix products and attention. Their precision follows `jax.default_matmul_precision`."""

from functools import partial

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from pdfnet_jax.ops.derivatives import is_reference_mode, with_vjp

Inputs = Float[Array, "*batch c"]
Kernel = Float[Array, "c d"]
Outputs = Float[Array, "*batch d"]


def is_bfloat16_precision() -> bool:
    """Return whether `jax.default_matmul_precision` is "bfloat16"."""
    return jax.config.values["jax_default_matmul_precision"] == "bfloat16"


def matmul(x: Inputs, kernel: Kernel) -> Outputs:
    """Compute `x @ kernel`. At bfloat16 precision, round the operands and accumulate in float32."""
    if is_reference_mode():
        return x @ kernel
    # XLA rounds the operands implicitly only on TPUs, but GPUs and recent CPUs benefit as much.
    multiply = _multiply_in_bfloat16 if is_bfloat16_precision() else jnp.matmul
    return multiply(x.reshape(-1, x.shape[-1]), kernel).reshape(*x.shape[:-1], -1)


def _contract_in_bfloat16(subscripts: str, *operands: Array) -> Array:
    rounded = (operand.astype(jnp.bfloat16) for operand in operands)
    contract = partial(jnp.einsum, subscripts)
    # An accelerator stores the result in bfloat16 too. XLA fuses the conversion to float32 into the
    # elementwise operations that follow, so the activations in memory are bfloat16.
    return jax.lax.platform_dependent(
        *rounded,
        cpu=partial(contract, preferred_element_type=jnp.float32),
        default=lambda *operands: contract(*operands).astype(jnp.float32),
    )


def _compute_bfloat16_vjp(inputs: tuple[Array, ...], cotangent: Array) -> tuple[Array, ...]:
    """Round the cotangent too. With JAX's default rule, both products would run in float32."""
    lhs, rhs = inputs
    return (
        _contract_in_bfloat16("mn,kn->mk", cotangent, rhs),
        _contract_in_bfloat16("mk,mn->kn", lhs, cotangent),
    )


@with_vjp(_compute_bfloat16_vjp)
def _multiply_in_bfloat16(
    lhs: Float[Array, "m k"], rhs: Float[Array, "k n"]
) -> Float[Array, "m n"]:
    return _contract_in_bfloat16("mk,kn->mn", lhs, rhs)


def _compute_lora_vjp(inputs: tuple[Array, ...], cotangent: Array) -> tuple[Array, ...]:
    x, kernel, lora_a, lora_b = inputs
    _, input_vjp = jax.vjp(lambda x: matmul(x, kernel + lora_a @ lora_b), x)
    _, weights_vjp = jax.vjp(
        lambda w, a, b: matmul(x, w) + matmul(matmul(x, a), b), kernel, lora_a, lora_b
    )
    return *input_vjp(cotangent), *weights_vjp(cotangent)


@with_vjp(_compute_lora_vjp)
def lora_matmul(
    x: Inputs, kernel: Kernel, lora_a: Float[Array, "c r"], lora_b: Float[Array, "r d"]
) -> Outputs:
    """Compute `x @ (kernel + lora_a @ lora_b)`.

    The gradients of the LoRA factors do not pass through the merged kernel. So if `kernel` is
    frozen, no gradient of its size is computed.
    """
    return matmul(x, kernel + lora_a @ lora_b)


def dot_product_attention(
    query: Float[Array, "b n c"],
    key: Float[Array, "b m c"],
    value: Float[Array, "b m c"],
    head_dim: int,
) -> Float[Array, "b n c"]:
    """Compute multi-head scaled dot-product attention, with `head_dim` channels per head."""
    shape = query.shape
    heads = [x.reshape(*x.shape[:2], -1, head_dim) for x in (query, key, value)]
    if is_bfloat16_precision() and not is_reference_mode() and jax.default_backend() != "cpu":
        return _attend_in_bfloat16(*heads).reshape(shape).astype(query.dtype)
    query, key, value = (x.swapaxes(1, 2) for x in heads)
    attention_weights = jax.nn.softmax(query / head_dim**0.5 @ key.mT)
    return (attention_weights @ value).swapaxes(1, 2).reshape(shape)


def _attend_in_bfloat16(*heads: Array) -> Array:
    """Apply attention to (query, key, value), with cuDNN's fused kernel if the GPU has one."""
    lengths = [jnp.full(len(x), x.shape[1], jnp.int32) for x in heads]
    # cuDNN's backward pass rejects odd sequence lengths, so pad them and pass the true ones.
    query, key, value = (
        jnp.pad(x.astype(jnp.bfloat16), ((0, 0), (0, x.shape[1] % 2), (0, 0), (0, 0)))
        for x in heads
    )
    output = jax.nn.dot_product_attention(
        query,
        key,
        value,
        query_seq_lengths=lengths[0],
        key_value_seq_lengths=lengths[1],
        implementation="cudnn" if _has_fused_attention() else "xla",
    )
    return output[:, : heads[0].shape[1]]


def _has_fused_attention() -> bool:
    """Return whether the device is an NVIDIA GPU of the Ampere generation or later."""
    capability = getattr(jax.local_devices()[0], "compute_capability", "")
    return capability[:1].isdigit() and float(capability) >= 8
