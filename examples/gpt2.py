"""Generates text with distilgpt2, with every matrix product and attention on `nvdsl.ops`.

    python examples/gpt2.py --prompt "The Moon is" --tokens 8
    python examples/gpt2.py --random

It needs PyTorch and transformers. Each step's logits are checked against PyTorch's, and on a GPU
both are timed.
"""

import argparse
import copy
import math
import statistics
import sys
import timeit
from collections.abc import Callable, Iterable
from typing import Any

import torch
import transformers
from tqdm import tqdm

import nvdsl as nv
from nvdsl import ops

NAME = "distilbert/distilgpt2"
NO_DOWNLOAD = f"cannot load {NAME}, but --random needs no download: "
SIZES = {
    "random": {"n_layer": 6, "n_head": 12, "n_embd": 768, "n_positions": 1024, "vocab_size": 50257},
    "tiny": {"n_layer": 2, "n_head": 2, "n_embd": 128, "n_positions": 64, "vocab_size": 257},
}
#: The bound on our error, as a multiple of that of PyTorch's f16 run, which rounds elsewhere.
TOLERANCE = 4

#: Takes the tokens from a position onwards, and gives the logits of the next one.
Decoder = Callable[[torch.Tensor, int], torch.Tensor]


@nv.func
def add_bias(x: Any, bias: Any) -> Any:
    return x + bias


@nv.func
def add_bias_gelu(x: Any, bias: Any) -> Any:
    x += bias
    return 0.5 * x * (1 + nv.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))


@nv.func
def add_bias_residual(x: Any, bias: Any, residual: Any) -> Any:
    return x + bias + residual


def linear(x: torch.Tensor, layer: Any, epilogue: Any, *operands: Any, out: Any = None) -> Any:
    return ops.matmul(x, layer.weight, epilogue=epilogue, operands=(layer.bias, *operands), out=out)


class NvdslDecoder:
    """GPT-2 on the weights of an f16 model. The embeddings and layer norms stay PyTorch's."""

    def __init__(self, model: Any) -> None:
        self.config, self.body, head = model.config, model.transformer, model.lm_head.weight
        # A TMA store needs rows of a multiple of 16 bytes, which 50257 logits are not.
        self.head = torch.nn.functional.pad(head, (0, 0, 0, -len(head) % 8))
        # A row is a token's query, key and value, so one product writes straight into the cache.
        shape = self.config.n_layer, self.config.n_positions, 3 * self.config.n_embd
        self.cache = head.new_zeros(shape)

    def __call__(self, tokens: torch.Tensor, start: int) -> torch.Tensor:
        end = start + len(tokens)
        x = self.body.wte(tokens) + self.body.wpe.weight[start:end]
        for block, cache in zip(self.body.h, self.cache, strict=True):
            linear(block.ln_1(x), block.attn.c_attn, add_bias, out=cache[start:end])
            q, k, v = map(self.heads, cache[:end].chunk(3, dim=1))
            attended = torch.empty_like(x)
            # The mask lets query i see keys 0 to i, which is right for the prompt. Later tokens
            # come one at a time, and see the whole cache.
            ops.attention(q[:, :, start:], k, v, causal=start == 0, out=self.heads(attended))
            x = linear(attended, block.attn.c_proj, add_bias_residual, x)
            hidden = linear(block.ln_2(x), block.mlp.c_fc, add_bias_gelu)
            x = linear(hidden, block.mlp.c_proj, add_bias_residual, x)
        return ops.matmul(self.body.ln_f(x[-1]), self.head.T)[: self.config.vocab_size]

    def heads(self, x: torch.Tensor) -> torch.Tensor:
        """A view of (length, features) as (1, heads, length, head dim)."""
        return x.view(1, len(x), self.config.n_head, -1).transpose(1, 2)


class TorchDecoder:
    """The same step by transformers, with its own KV cache."""

    def __init__(self, model: Any) -> None:
        self.model, self.cache = model, None

    def __call__(self, tokens: torch.Tensor, start: int) -> torch.Tensor:
        cache = self.cache if start else None
        output = self.model(tokens[None], past_key_values=cache, use_cache=True, logits_to_keep=1)
        self.cache = output.past_key_values
        return output.logits[0, -1]


def generate(decoder: Decoder, prompt: torch.Tensor, steps: Iterable[int]) -> tuple[Any, Any]:
    """Greedy decoding. Returns the new tokens, and the logits that chose each."""
    tokens, start, logits = prompt, 0, []
    for _ in steps:
        logits.append(decoder(tokens, start))
        tokens, start = logits[-1].argmax(0, keepdim=True), start + len(tokens)
    stacked = torch.stack(logits)
    return stacked.argmax(1), stacked


def check(logits: torch.Tensor, tokens: torch.Tensor, single: Any, half: Any) -> None:
    """Exits unless the logits of the last tokens are nearly as close to f32's as PyTorch's f16."""
    expected, peer = (
        model(tokens[None, :-1], logits_to_keep=len(logits)).logits[0] for model in (single, half)
    )
    error, peer_error = ((each - expected).abs().max().item() for each in (logits, peer))
    report = f"the largest error beside f32 is {error:.3g}, and PyTorch's in f16 {peer_error:.3g}"
    if not error <= TOLERANCE * peer_error < math.inf:
        sys.exit(f"the logits are wrong: {report}")
    print(f"the logits are right: {report}")


def compare_speed(model: Any, prompt: torch.Tensor, count: int, rounds: int = 9) -> None:
    """Times whole generations by the wall clock, taking turns. The first round warms up."""

    def seconds(decoder: Decoder) -> float:
        # Reading the tokens back waits for the GPU.
        return timeit.timeit(lambda: generate(decoder, prompt, range(count))[0].tolist(), number=1)

    decoders = NvdslDecoder(model), TorchDecoder(model)
    _, *times = ([seconds(decoder) for decoder in decoders] for _ in range(1 + rounds))
    ours, theirs = (count / statistics.median(each) for each in zip(*times, strict=True))
    print(
        f"tokens a second in f16 on the {nv.device_info().name}: "
        f"nvdsl {ours:.4g}, PyTorch {theirs:.4g}, ratio {ours / theirs:.3g}"
    )


def run(model: Any, ids: list[int], count: int, decode: Callable[[list[int]], str]) -> None:
    # CPU tensors go to a GPU if there is one, by a copy at each call, and else to the simulator.
    device = "cuda" if nv.device_info().kind == "cuda" and torch.cuda.is_available() else "cpu"
    single = model.to(device, torch.float32).eval()
    half, prompt = copy.deepcopy(single).half(), torch.tensor(ids, device=device)

    steps = tqdm(range(count), bar_format="{n}/{total} tokens |{bar:24}|")
    new, logits = generate(NvdslDecoder(half), prompt, steps)
    print(decode(ids + new.tolist()))
    check(logits, torch.cat([prompt, new]), single, half)
    if device == "cuda":
        compare_speed(half, prompt, count)
    else:
        print("not timed: that takes a GPU, and a CUDA build of PyTorch")


def random_model(config: Any) -> Any:
    torch.manual_seed(0)
    # Scores of about 1 make attention selective, so that a wrong key shows in the logits.
    config.initializer_range = config.n_embd**-0.5
    model: Any = transformers.GPT2LMHeadModel(config)
    for parameter in model.parameters():
        if parameter.ndim == 1:  # biases start as 0 and gains as 1, which would hide their absence
            parameter += 0.1 * torch.randn_like(parameter)
    return model


def download(kind: Any) -> Any:
    try:
        return kind.from_pretrained(NAME)
    except OSError as error:
        sys.exit(NO_DOWNLOAD + str(error).partition("\n")[0])


def text(argument: str) -> str:
    if not argument.encode():  # which also refuses bytes that the locale could not decode
        raise argparse.ArgumentTypeError("it is empty")
    return argument


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Generates text with distilgpt2 on nvdsl.ops.")
    add = parser.add_argument
    add("--prompt", type=text, default="The Moon is", help="a random model takes its bytes")
    add("--tokens", type=int, default=8, help="how many to generate (default: 8)")
    add("--random", action="store_true", help="random weights, which need no download")
    add("--tiny", action="store_true", help="a very small model with random weights")
    options = parser.parse_args(arguments)
    if options.tokens < 1:
        parser.error("--tokens must be at least 1")

    if options.random or options.tiny:
        sizes: Any = SIZES["tiny" if options.tiny else "random"]
        config = transformers.GPT2Config(**sizes, bos_token_id=None, eos_token_id=None)
        tokenizer, ids = None, list(options.prompt.encode())
    else:
        config, tokenizer = download(transformers.GPT2Config), download(transformers.GPT2Tokenizer)
        if not (ids := tokenizer.encode(options.prompt, verbose=False)):
            sys.exit(NO_DOWNLOAD + "the tokenizer came without its vocabulary")
    if len(ids) + options.tokens > config.n_positions:
        parser.error(
            f"the prompt's {len(ids)} tokens and {options.tokens} more do not fit in "
            f"the model's {config.n_positions} positions"
        )
    with torch.inference_mode():
        model = download(transformers.GPT2LMHeadModel) if tokenizer else random_model(config)
        run(model, ids, options.tokens, tokenizer.decode if tokenizer else str)


if __name__ == "__main__":
    main()
