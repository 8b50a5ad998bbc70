"""Generates text with distilgpt2, with every matrix product and attention on `nvdsl.ops`.

    python examples/gpt2.py --prompt "The Moon is" --prompt "Once upon a time, a" --tokens 8
    python examples/gpt2.py --random

The prompts are packed into one pass, and then decoded as a batch from a paged cache. It needs
PyTorch and transformers. The logits and the tokens are checked against PyTorch's, and on a GPU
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
PROMPTS = "The Moon is", "Water", "My dog"
PAGE_SIZE = 16
#: The bound on our error, as a multiple of that of PyTorch's f16 run, which rounds elsewhere.
TOLERANCE = 4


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


def linear(x: torch.Tensor, layer: Any, epilogue: Any, *operands: Any) -> Any:
    return ops.matmul(x, layer.weight, epilogue=epilogue, operands=(layer.bias, *operands))


class NvdslDecoder:
    """GPT-2 on the weights of an f16 model, with room for `count` tokens after each prompt.

    The embeddings, the layer norms and the writes to the cache stay PyTorch's.
    """

    def __init__(self, model: Any, prompts: list[torch.Tensor], count: int) -> None:
        self.config, self.body, head = model.config, model.transformer, model.lm_head.weight
        # A TMA store needs rows of a multiple of 16 bytes, which 50257 logits are not.
        self.head = torch.nn.functional.pad(head, (0, 0, 0, -len(head) % 8))
        self.tokens, self.sequences = torch.cat(prompts), torch.arange(len(prompts)).to(head.device)
        self.prompt_lengths = self.tokens.new_tensor([len(prompt) for prompt in prompts])
        self.lengths = self.prompt_lengths

        # Pages are dealt out in turn, as to growing sequences, so each one's lie scattered.
        pages = [math.ceil((len(prompt) + count) / PAGE_SIZE) for prompt in prompts]
        in_use = torch.arange(max(pages))[:, None] < torch.tensor(pages)
        table = torch.full(in_use.shape, -1).masked_scatter(in_use, torch.arange(sum(pages)))
        self.table = table.T.contiguous().to(head.device)
        # A row is a token's key and value. What is not written yet has no effect, even NaN.
        heads = self.config.n_head, self.config.n_embd // self.config.n_head
        self.cache = head.new_full((len(self.body.h), sum(pages), PAGE_SIZE, 2, *heads), math.nan)

    def prefill(self) -> torch.Tensor:
        """The logits that follow each prompt. The prompts lie end to end, with no padding."""
        self.lengths = self.prompt_lengths
        ends, rows = self.lengths.cumsum(0), len(self.tokens)
        sequences = self.sequences.repeat_interleave(self.lengths, output_size=rows)
        positions = torch.arange(rows, device=ends.device) - (ends - self.lengths)[sequences]

        def attend(qkv: torch.Tensor, cache: torch.Tensor, out: torch.Tensor) -> None:
            q, k, v, out = (x.transpose(0, 1)[None] for x in (*qkv.unbind(1), out))
            ops.attention(q, k, v, causal=True, ends=ends, out=out)

        return self.logits(self.layers(self.tokens, sequences, positions, attend)[ends - 1])

    def step(self, tokens: torch.Tensor) -> torch.Tensor:
        """The logits that follow one more token of each sequence."""
        positions, self.lengths = self.lengths, self.lengths + 1

        def attend(qkv: torch.Tensor, cache: torch.Tensor, out: torch.Tensor) -> None:
            k_cache, v_cache = cache.unbind(2)
            ops.paged_attention(qkv[:, 0], k_cache, v_cache, self.table, self.lengths, out=out)

        return self.logits(self.layers(tokens, self.sequences, positions, attend))

    def layers(
        self,
        tokens: torch.Tensor,
        sequences: torch.Tensor,
        positions: torch.Tensor,
        attend: Callable[..., None],
    ) -> Any:
        x = self.body.wte(tokens) + self.body.wpe(positions)
        places = self.table[sequences, positions // PAGE_SIZE], positions % PAGE_SIZE
        for block, cache in zip(self.body.h, self.cache, strict=True):
            qkv = linear(block.ln_1(x), block.attn.c_attn, add_bias)
            qkv = qkv.view(len(x), 3, self.config.n_head, -1)
            cache[places] = qkv[:, 1:]
            attended = torch.empty_like(x)
            attend(qkv, cache, attended.view_as(qkv[:, 0]))
            x = linear(attended, block.attn.c_proj, add_bias_residual, x)
            hidden = linear(block.ln_2(x), block.mlp.c_fc, add_bias_gelu)
            x = linear(hidden, block.mlp.c_proj, add_bias_residual, x)
        return x

    def logits(self, x: torch.Tensor) -> Any:
        """In f32, since rounding to f16 would make ties of its own."""
        logits = ops.matmul(self.body.ln_f(x), self.head.T, dtype=nv.f32)
        return logits[:, : self.config.vocab_size]


class TorchDecoder:
    """The same by transformers, with its own KV cache, and the prompts padded on the left."""

    def __init__(self, model: Any, prompts: list[torch.Tensor]) -> None:
        self.model, self.cache = model, None
        self.padded = torch.nn.utils.rnn.pad_sequence(prompts, True, -1, padding_side="left")

    def prefill(self) -> Any:
        self.cache, self.mask = None, self.padded[:, :0] >= 0
        return self.extend(self.padded)

    def step(self, tokens: torch.Tensor) -> Any:
        return self.extend(tokens[:, None])

    def extend(self, tokens: torch.Tensor) -> Any:
        self.mask = torch.cat([self.mask, tokens >= 0], 1)
        output = self.model(
            tokens.clamp(min=0),
            attention_mask=self.mask,
            position_ids=(self.mask.cumsum(1) - 1).clamp(min=0)[:, -tokens.shape[1] :],
            past_key_values=self.cache,
            use_cache=True,
            logits_to_keep=1,
        )
        self.cache = output.past_key_values
        return output.logits[:, -1]


def generate(decoder: NvdslDecoder | TorchDecoder, steps: Iterable[int]) -> tuple[Any, Any]:
    """Greedy decoding. Returns each sequence's new tokens, and the logits that chose them."""
    logits: list[torch.Tensor] = []
    for _ in steps:
        logits.append(decoder.step(logits[-1].argmax(1)) if logits else decoder.prefill())
    stacked = torch.stack(logits, 1)
    return stacked.argmax(2), stacked


def logits_of(model: Any, prompts: list[torch.Tensor], new: torch.Tensor) -> torch.Tensor:
    """PyTorch's logits before each new token, from each sequence alone and with no cache."""
    texts = (torch.cat([prompt, tokens[:-1]]) for prompt, tokens in zip(prompts, new, strict=True))
    return torch.cat([model(text[None], logits_to_keep=new.shape[1]).logits for text in texts])


def check(new: torch.Tensor, logits: torch.Tensor, single: Any, half: Any) -> None:
    """Exits unless the logits and the tokens agree with PyTorch's logits in f32, `single`.

    Each step starts from our own tokens. So if every one is f32's best, they are what PyTorch
    generates. Two logits that the error of its f16 run, `half`, could exchange are a near tie.
    """
    error, peer_error = ((each - single).abs().max().item() for each in (logits, half))
    report = f"the largest error beside f32 is {error:.3g}, and PyTorch's in f16 {peer_error:.3g}"
    if not error <= TOLERANCE * peer_error < math.inf:
        sys.exit(f"the logits are wrong: {report}")
    print(f"the logits are right: {report}")

    if not (others := (new != single.argmax(2)).sum().item()):
        print("the tokens are PyTorch's")
        return
    gap = (single.amax(2, keepdim=True) - single.gather(2, new[..., None])).max().item()
    report = f"{others} of {new.numel()} differ, by at most {gap:.3g} in f32's logits"
    if gap > 2 * peer_error:
        sys.exit(f"the tokens are wrong: {report}")
    print(f"the tokens are PyTorch's but for near ties, which f16 cannot decide: {report}")


def compare_speed(model: Any, prompts: list[torch.Tensor], count: int, rounds: int = 9) -> None:
    """Times whole generations by the wall clock, taking turns. The first round warms up."""

    def seconds(decoder: NvdslDecoder | TorchDecoder) -> float:
        # Reading the tokens back waits for the GPU.
        return timeit.timeit(lambda: generate(decoder, range(count))[0].tolist(), number=1)

    decoders = NvdslDecoder(model, prompts, count), TorchDecoder(model, prompts)
    _, *times = ([seconds(decoder) for decoder in decoders] for _ in range(1 + rounds))
    tokens = count * len(prompts)
    ours, theirs = (tokens / statistics.median(each) for each in zip(*times, strict=True))
    print(
        f"tokens a second in f16 on the {nv.device_info().name}: "
        f"nvdsl {ours:.4g}, PyTorch {theirs:.4g}, ratio {ours / theirs:.3g}"
    )


def run(model: Any, ids: list[list[int]], count: int, decode: Callable[[list[int]], str]) -> None:
    # CPU tensors go to a GPU if there is one, by a copy at each call, and else to the simulator.
    device = "cuda" if nv.device_info().kind == "cuda" and torch.cuda.is_available() else "cpu"
    single = model.to(device, torch.float32).eval()
    half = copy.deepcopy(single).half()
    prompts = [torch.tensor(each, device=device) for each in ids]

    steps = tqdm(range(count), bar_format="{n}/{total} tokens |{bar:24}|")
    new, logits = generate(NvdslDecoder(half, prompts, count), steps)
    for prompt, tokens in zip(ids, new.tolist(), strict=True):
        print(decode(prompt + tokens))
    check(new, logits, logits_of(single, prompts, new), logits_of(half, prompts, new))
    if device == "cuda":
        compare_speed(half, prompts, count)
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
    add("--prompt", type=text, action="append", help="may repeat; a random model takes its bytes")
    add("--tokens", type=int, default=8, help="how many follow each prompt (default: 8)")
    add("--random", action="store_true", help="random weights, which need no download")
    add("--tiny", action="store_true", help="a very small model with random weights")
    options = parser.parse_args(arguments)
    if options.tokens < 1:
        parser.error("--tokens must be at least 1")
    prompts = options.prompt or PROMPTS

    if options.random or options.tiny:
        sizes: Any = SIZES["tiny" if options.tiny else "random"]
        config = transformers.GPT2Config(**sizes, bos_token_id=None, eos_token_id=None)
        tokenizer, ids = None, [list(prompt.encode()) for prompt in prompts]
    else:
        config, tokenizer = download(transformers.GPT2Config), download(transformers.GPT2Tokenizer)
        if not all(ids := [tokenizer.encode(prompt, verbose=False) for prompt in prompts]):
            sys.exit(NO_DOWNLOAD + "the tokenizer came without its vocabulary")
    if (longest := max(map(len, ids))) + options.tokens > config.n_positions:
        parser.error(
            f"a prompt's {longest} tokens and {options.tokens} more do not fit in "
            f"the model's {config.n_positions} positions"
        )
    with torch.inference_mode():
        model = download(transformers.GPT2LMHeadModel) if tokenizer else random_model(config)
        run(model, ids, options.tokens, tokenizer.decode if tokenizer else str)


if __name__ == "__main__":
    main()
