"""Real PyTorch programs, on random weights and data, for record.py to record and the benchmarks to time.

Each is an endless generator that takes a step for each item that is asked for, and yields its loss or
another result as a tensor. The sizes are seeded, so every run asks for the same memory.
"""

import contextlib
import itertools
import random
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor, distributed, nn
from torch.nn.functional import cross_entropy, normalize, scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint

DEVICE = "cuda"
WIDTH, HEADS, VOCABULARY = 1024, 16, 16_000  # of the language models
GROWN_ROWS = 1 << 19  # of the tensors that grow

Cache = list[Tensor]  # one layer's keys and values, or nothing before the first token


def feed_forward(hidden: int) -> nn.Module:
    return nn.Sequential(nn.Linear(WIDTH, hidden), nn.GELU(), nn.Linear(hidden, WIDTH))


class Experts(nn.Module):
    """Sends each token to the best two of eight experts, so that their batches vary in size."""

    def __init__(self) -> None:
        super().__init__()
        self.experts = nn.ModuleList(feed_forward(2 * WIDTH) for _ in range(8))
        self.router = nn.Linear(WIDTH, len(self.experts))

    def forward(self, states: Tensor) -> Tensor:
        tokens = states.flatten(0, 1)
        weights, chosen = (part.flatten() for part in self.router(tokens).softmax(-1).topk(2))
        counts = chosen.bincount(minlength=len(self.experts)).tolist()
        output = torch.zeros_like(tokens)
        for expert, routes in zip(self.experts, chosen.argsort(stable=True).split(counts), strict=True):
            rows = routes // 2
            output.index_add_(0, rows, (expert(tokens[rows]) * weights[routes, None]).to(output.dtype))
        return output.view_as(states)


class Layer(nn.Module):
    def __init__(self, mixer: nn.Module) -> None:
        super().__init__()
        self.first_norm, self.second_norm = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.project, self.merge, self.mixer = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH), mixer

    def forward(self, states: Tensor, cache: Cache | None = None) -> Tensor:
        projected = self.project(self.first_norm(states)).unflatten(-1, (3, HEADS, -1))
        query, key, value = projected.permute(2, 0, 3, 1, 4)
        if cache:
            key, value = cache[:] = torch.cat([cache[0], key], 2), torch.cat([cache[1], value], 2)
        elif cache is not None:
            key, value = cache[:] = key.contiguous(), value.contiguous()
        attended = scaled_dot_product_attention(query, key, value, is_causal=states.shape[1] > 1)
        states = states + self.merge(attended.transpose(1, 2).flatten(2))
        return states + self.mixer(self.second_norm(states))


class LanguageModel(nn.Module):
    def __init__(self, mixers: list[nn.Module], recompute: bool = False) -> None:
        super().__init__()
        self.embed, self.layers = nn.Embedding(VOCABULARY, WIDTH), nn.ModuleList(map(Layer, mixers))
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, VOCABULARY))
        self.recompute = recompute

    def loss(self, tokens: Tensor) -> Tensor:
        states = self.embed(tokens[:, :-1])
        for layer in self.layers:
            states = checkpoint(layer, states, use_reentrant=False) if self.recompute else layer(states)
        return cross_entropy(self.head(states).flatten(0, 1), tokens[:, 1:].flatten())

    def next_tokens(self, tokens: Tensor, caches: list[Cache]) -> Tensor:
        states = self.embed(tokens)
        for layer, cache in zip(self.layers, caches, strict=True):
            states = layer(states, cache)
        return self.head(states[:, -1:]).argmax(-1)


def begin(deterministic: bool = False) -> random.Random:
    """Seed the run, and undo the settings of any earlier one."""
    torch.manual_seed(0)
    torch.use_deterministic_algorithms(deterministic)
    torch.utils.deterministic.fill_uninitialized_memory = False
    torch.set_float32_matmul_precision("highest")
    torch.backends.cuda.enable_cudnn_sdp(False)  # It would build a plan for each new length of text.
    return random.Random(0)


def train_on_text(model: LanguageModel, batches: Iterator[Tensor]) -> Iterator[Tensor]:
    optimiser = torch.optim.AdamW(model.parameters(), lr=1e-4)
    for tokens in batches:
        with torch.autocast(DEVICE, torch.bfloat16):
            loss = model.loss(tokens)
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()
        yield loss.detach()


def checkpoint_train() -> Iterator[Tensor]:
    """Twelve layers with activation checkpointing, on 8 sequences of 256 to 2,048 tokens."""
    chance = begin()
    with torch.device(DEVICE):
        model = LanguageModel([feed_forward(4 * WIDTH) for _ in range(12)], recompute=True)
    lengths = (chance.randint(256, 2048) for _ in itertools.count())
    yield from train_on_text(model, (torch.randint(VOCABULARY, (8, n), device=DEVICE) for n in lengths))


def experts_train() -> Iterator[Tensor]:
    """Four layers of experts, on 16 sequences of 1,024 tokens.

    As in real text, a few words make up much of a batch. They change with each batch, and the experts'
    loads with them.
    """
    chance = begin()
    with torch.device(DEVICE):
        model = LanguageModel([Experts() for _ in range(4)])

    def batch(first_word: int) -> Tensor:
        ranks = (VOCABULARY ** torch.rand(16, 1025, device=DEVICE)).long()
        return (first_word + ranks) % VOCABULARY

    yield from train_on_text(model, (batch(chance.randrange(VOCABULARY)) for _ in itertools.count()))


def answer(model: LanguageModel, chance: random.Random) -> Iterator[Tensor]:
    """Answer one batch of prompts after another, a token at a time."""
    while True:
        prompts, length = chance.randint(1, 16), int(2 ** chance.uniform(7, 12))
        tokens = torch.arange(prompts * length, device=DEVICE).view(prompts, length) % VOCABULARY
        caches: list[Cache] = [[] for _ in model.layers]
        for _ in range(chance.randint(2, 16)):
            tokens = model.next_tokens(tokens, caches)
            yield tokens


def threads_serve() -> Iterator[Tensor]:
    """Four threads, each with its own stream and two batches of prompts in progress, on one model.

    A step is four tokens for every batch. A thread waits only for its own stream, and once in a step.
    """
    begin()
    with torch.device(DEVICE):
        model = LanguageModel([feed_forward(4 * WIDTH) for _ in range(4)]).bfloat16()
    torch.cuda.synchronize()

    def serve(seed: int) -> Iterator[Tensor]:
        stream = torch.cuda.Stream()
        batches = [answer(model, random.Random(2 * seed + index)) for index in range(2)]
        while True:
            with torch.cuda.stream(stream), torch.inference_mode():
                total = torch.cat([next(batch) for batch in 4 * batches]).sum().cpu()
            yield total

    with contextlib.ExitStack() as stack:
        threads = {stack.enter_context(ThreadPoolExecutor(1)): serve(seed) for seed in range(4)}
        while True:
            futures = [thread.submit(next, server) for thread, server in threads.items()]
            yield torch.stack([future.result() for future in futures]).sum()


def growing_tensors() -> Iterator[Tensor]:
    """Three banks of vectors, which are searched and extended by `torch.cat`, and start again when full."""
    chance = begin()
    while True:
        banks = [torch.randn(1, width, device=DEVICE) for width in (WIDTH, WIDTH * 3 // 4, WIDTH // 4)]
        while max(map(len, banks)) < GROWN_ROWS:
            index = chance.randrange(len(banks))
            rows = chance.randint(GROWN_ROWS // 400, GROWN_ROWS // 40)
            vectors = normalize(torch.randn(rows, banks[index].shape[1], device=DEVICE))
            nearest = (vectors[:64] @ banks[index].T).amax(1).mean()
            banks[index] = torch.cat([banks[index], vectors])
            yield nearest


def two_towers_train() -> Iterator[Tensor]:
    """Contrastive training of an image and a text model, on four streams.

    One stream copies and normalises the next batch, each tower has its own, and the default stream has the
    weights, the loss and the optimiser.
    """
    import torchvision

    begin()
    batch, width, vocabulary = 128, 512, 32_000
    layer = nn.TransformerEncoderLayer(width, 8, 4 * width, batch_first=True)
    text = nn.Sequential(nn.Embedding(vocabulary, width), nn.TransformerEncoder(layer, 6)).cuda()
    image = torchvision.models.resnet18(num_classes=width).cuda()
    optimiser = torch.optim.AdamW([*image.parameters(), *text.parameters()], lr=1e-4)
    main = torch.cuda.current_stream()
    loader, image_stream, text_stream = (torch.cuda.Stream() for _ in range(3))
    pixels = torch.randint(256, (batch, 3, 224, 224), dtype=torch.uint8).pin_memory()

    def prefetch() -> tuple[Tensor, Tensor]:
        tokens = torch.randint(vocabulary, (batch, int(torch.randint(24, 129, ())))).pin_memory()
        with torch.cuda.stream(loader):
            return pixels.cuda(non_blocking=True).float() / 127.5 - 1, tokens.cuda(non_blocking=True)

    def embed(tower: nn.Module, stream: torch.cuda.Stream, data: Tensor) -> Tensor:
        stream.wait_stream(main)
        stream.wait_stream(loader)
        data.record_stream(stream)
        with torch.cuda.stream(stream), torch.autocast(DEVICE, torch.bfloat16):
            output: Tensor = tower(data)
        output.record_stream(main)
        return output

    images, tokens = prefetch()
    while True:
        seen, read = embed(image, image_stream, images), embed(text, text_stream, tokens)
        images, tokens = prefetch()
        main.wait_stream(image_stream)
        main.wait_stream(text_stream)
        logits = 20 * normalize(seen.float()) @ normalize(read.float().mean(1)).T
        labels = torch.arange(batch, device=DEVICE)
        loss = cross_entropy(logits, labels) + cross_entropy(logits.T, labels)
        loss.backward()
        optimiser.step()
        value = loss.detach().cpu()  # This waits, so the gradients can go.
        optimiser.zero_grad()
        yield value


def train_in_float32(model: nn.Module, loss_of: Callable[[int], Tensor]) -> Iterator[Tensor]:
    optimiser = torch.optim.AdamW(model.train().parameters(), lr=1e-4)
    for number in itertools.count():
        optimiser.zero_grad()
        loss = loss_of(number)
        loss.backward()
        optimiser.step()
        yield loss.detach()


def resnet50() -> Iterator[Tensor]:
    """ResNet-50 with deterministic algorithms, on 128 images of 224 by 224."""
    import torchvision

    begin(deterministic=True)
    with torch.device(DEVICE):
        model = torchvision.models.resnet50()

    def loss(_: int) -> Tensor:
        images = torch.randn(128, 3, 224, 224, device=DEVICE)
        return cross_entropy(model(images), torch.randint(1000, (128,), device=DEVICE))

    yield from train_in_float32(model, loss)


def gpt2() -> Iterator[Tensor]:
    """GPT-2 small with deterministic algorithms, on 8 sequences of 256 to 1,024 tokens."""
    from transformers import GPT2Config, GPT2LMHeadModel

    begin(deterministic=True)
    with torch.device(DEVICE):
        model = GPT2LMHeadModel(GPT2Config(use_cache=False))

    def loss(number: int) -> Tensor:
        tokens = torch.randint(50257, (8, random.Random(number).randint(256, 1024)), device=DEVICE)
        return model(tokens, labels=tokens).loss

    yield from train_in_float32(model, loss)


def fsdp2() -> Iterator[Tensor]:
    """Six sharded feed-forward blocks, with prefetched batches of 6,144 to 14,336 rows. No step waits.

    It runs in the default process group, which must exist.
    """
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.fsdp import fully_shard

    begin()
    torch.set_float32_matmul_precision("high")
    with torch.device(DEVICE):
        model = nn.Sequential(*(feed_forward(4 * WIDTH) for _ in range(6)))
    mesh = DeviceMesh.from_group(distributed.group.WORLD, DEVICE)
    for part in (*model, model):
        fully_shard(part, mesh=mesh)
    optimiser = torch.optim.AdamW(model.parameters(), lr=1e-5)
    samples, chance = torch.randn(14336, WIDTH).pin_memory(), random.Random(distributed.get_rank())
    main, side = torch.cuda.current_stream(), torch.cuda.Stream()
    while True:
        with torch.cuda.stream(side):
            batch = samples[: chance.randint(6144, len(samples))].to(DEVICE, non_blocking=True)
        main.wait_stream(side)
        batch.record_stream(main)
        loss = model(batch).square().mean()
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()
        yield loss.detach()
