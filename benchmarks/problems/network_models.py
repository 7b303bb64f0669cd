"""The Flax models of the network benchmark, sized for about a millisecond per step."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np


class MLP(nn.Module):
    widths: tuple[int, ...]

    @nn.compact
    def __call__(self, x):
        x = x.reshape(len(x), -1)
        for width in self.widths[:-1]:
            x = nn.relu(nn.Dense(width)(x))
        return nn.Dense(self.widths[-1])(x)


class TransformerBlock(nn.Module):
    head_count: int
    is_causal: bool

    @nn.compact
    def __call__(self, x, _=None):
        mask = nn.make_causal_mask(x[..., 0]) if self.is_causal else None
        x += nn.MultiHeadAttention(self.head_count)(nn.LayerNorm()(x), mask=mask)
        hidden = nn.gelu(nn.Dense(4 * x.shape[-1])(nn.LayerNorm()(x)))
        return x + nn.Dense(x.shape[-1])(hidden), None


class Transformer(nn.Module):
    vocabulary_size: int
    width: int
    depth: int
    head_count: int = 2

    @nn.compact
    def __call__(self, tokens):
        x = nn.Embed(self.vocabulary_size, self.width)(tokens)
        x += nn.Embed(tokens.shape[1], self.width)(jnp.arange(tokens.shape[1])[None])
        for _ in range(self.depth):
            x, _ = TransformerBlock(self.head_count, is_causal=True)(x)
        return nn.Dense(self.vocabulary_size)(nn.LayerNorm()(x))


class VisionTransformer(nn.Module):
    """Its two blocks are stacked by `nn.scan`, and its head starts at zero."""

    class_count: int

    @nn.compact
    def __call__(self, images):
        x = nn.Conv(32, (4, 4), strides=4)(images).reshape(len(images), -1, 32)
        x += nn.Embed(x.shape[1], 32)(jnp.arange(x.shape[1])[None])
        blocks = nn.scan(
            TransformerBlock,
            variable_axes={"params": 0},
            split_rngs={"params": True},
            length=2,
        )
        x, _ = blocks(head_count=2, is_causal=False, name="scanned")(x, None)
        head = nn.Dense(self.class_count, kernel_init=nn.initializers.zeros)
        return head(nn.LayerNorm()(x.mean(1)))


class RecurrentModel(nn.Module):
    cell_type: type[nn.RNNCellBase]
    vocabulary_size: int

    @nn.compact
    def __call__(self, tokens):
        x = nn.RNN(self.cell_type(48))(nn.Embed(self.vocabulary_size, 24)(tokens))
        return nn.Dense(self.vocabulary_size)(x)


class WordModel(nn.Module):
    """Predicts a word from the previous ones, with tied input and output embeddings."""

    vocabulary_size: int

    @nn.compact
    def __call__(self, tokens):
        embed = nn.Embed(self.vocabulary_size, 32)
        return embed.attend(MLP((64, 32))(embed(tokens)))


class ConvolutionalClassifier(nn.Module):
    @nn.compact
    def __call__(self, x):
        for channel_count in (16, 32):
            x = nn.relu(nn.Conv(channel_count, (3, 3), strides=2, padding="VALID")(x))
        return MLP((64, 10))(x)


class ConvolutionalDenoiser(nn.Module):
    @nn.compact
    def __call__(self, images):
        x = images
        for _ in range(3):
            x = nn.relu(nn.Conv(16, (3, 3))(x))
        return images + nn.Conv(images.shape[-1], (3, 3))(x)


class VariationalAutoencoder(nn.Module):
    """Returns the negative evidence lower bound of each image."""

    @nn.compact
    def __call__(self, images, noise):
        x = images.reshape(len(images), -1)
        mean, log_variance = jnp.split(MLP((64, 2 * noise.shape[1]))(x), 2, axis=1)
        logits = MLP((64, x.shape[1]))(mean + jnp.exp(log_variance / 2) * noise)
        divergence = (mean**2 + jnp.exp(log_variance) - log_variance - 1) / 2
        return (nn.softplus(logits) - x * logits).sum(1) + divergence.sum(1)


class DiffusionModel(nn.Module):
    """Predicts the noise in `x`. Each residual branch starts at zero."""

    @nn.compact
    def __call__(self, x, time):
        phases = time * 2.0 ** jnp.arange(4)[None]
        hidden = nn.Dense(64)(jnp.hstack([x, jnp.sin(phases), jnp.cos(phases)]))
        for _ in range(3):
            branch = nn.silu(nn.Dense(64)(nn.LayerNorm()(hidden)))
            hidden += nn.Dense(64, kernel_init=nn.initializers.zeros)(branch)
        return nn.Dense(x.shape[1])(hidden)


def load_resnet_stem(class_count):
    """Returns `(apply, params)` for ResNet-18's stem and first block, with a new head.

    The weights are timm's `resnet18.a1_in1k`. BatchNorm keeps its pretrained
    statistics, and its scales and biases are trained.
    """
    from huggingface_hub import hf_hub_download
    from safetensors.numpy import load_file

    stored = load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))
    norm_names = {"conv1": "bn1"} | {
        f"layer1.0.conv{i}": f"layer1.0.bn{i}" for i in (1, 2)
    }
    params = {
        name: {
            "kernel": stored[f"{name}.weight"].transpose(2, 3, 1, 0),
            "scale": stored[f"{norm}.weight"],
            "bias": stored[f"{norm}.bias"],
        }
        for name, norm in norm_names.items()
    }
    head = np.random.default_rng(0).normal(0, 0.02, (64, class_count))
    params["head"] = {"kernel": head, "bias": np.zeros(class_count)}

    def apply_layer(params, name, x, stride=1):
        layer, norm = params[name], norm_names[name]
        # On inputs this small, one product is several times faster than lax.conv.
        size, kernel = x.shape[1], layer["kernel"]
        x = jnp.pad(x, [(0, 0), *[(len(kernel) // 2,) * 2] * 2, (0, 0)])
        windows = [
            x[:, i : i + size : stride, j : j + size : stride]
            for i, j in np.ndindex(kernel.shape[:2])
        ]
        x = jnp.concatenate(windows, -1) @ kernel.reshape(-1, kernel.shape[-1])
        mean, variance = stored[f"{norm}.running_mean"], stored[f"{norm}.running_var"]
        return (x - mean) / np.sqrt(variance + 1e-5) * layer["scale"] + layer["bias"]

    def apply(params, images):
        x = nn.relu(apply_layer(params, "conv1", images, stride=2))
        x = nn.max_pool(x, (3, 3), (2, 2), ((1, 1), (1, 1)))
        branch = nn.relu(apply_layer(params, "layer1.0.conv1", x))
        x = nn.relu(x + apply_layer(params, "layer1.0.conv2", branch))
        return x.mean((1, 2)) @ params["head"]["kernel"] + params["head"]["bias"]

    return apply, jax.tree.map(lambda x: jnp.asarray(x, jnp.float32), params)
