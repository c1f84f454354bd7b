"""Experts, key routers and controls in PyTorch, from their definitions, by computing everything and masking."""

import torch
from torch import nn

from torch_reference import choose_tokens

WIDTH, HEADS, GROUPS, HIDDEN, VOCABULARY, LAYERS = 24, 4, 2, 37, 101, 2


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm_1, self.norm_2 = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.qkv, self.out = nn.Linear(WIDTH, WIDTH + 2 * WIDTH * GROUPS // HEADS), nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, HIDDEN), nn.GELU(), nn.Linear(HIDDEN, WIDTH))

    def attend(self, x, mask, factors=1):
        """`factors` scale the values, for each query and key."""
        size, share = WIDTH // HEADS, HEADS // GROUPS
        q, k, v = (
            each.transpose(1, 2) for each in self.qkv(x).unflatten(2, (-1, size)).split([HEADS, GROUPS, GROUPS], 2)
        )
        k, v = (each[:, :, None].expand(-1, -1, share, -1, -1).flatten(1, 2) for each in (k, v))
        weights = (q @ k.mT + mask).softmax(3)
        return self.out(((weights if isinstance(factors, int) else weights * factors) @ v).transpose(1, 2).flatten(2))


class Dense(nn.Module):
    """A pre-norm decoder, or a post-norm encoder. Attention has a bias that follows the distance."""

    def __init__(self, causal):
        super().__init__()
        torch.manual_seed(0)
        self.causal, self.embedding, self.head = causal, nn.Embedding(VOCABULARY, WIDTH), nn.Linear(WIDTH, VOCABULARY)
        self.blocks = nn.ModuleList(Block() for _ in range(LAYERS))

    def forward(self, input_ids, attention_mask):
        positions = torch.arange(input_ids.shape[1])
        distance, visible = positions[:, None] - positions, attention_mask[:, None, None] == 1
        mask = torch.where(visible & (distance >= 0) if self.causal else visible, 0.0, -1e9) - 0.05 * distance.abs()
        x = self.embedding(input_ids)
        for number in range(LAYERS):
            x = self.run_block(number, x, mask)
        return {"logits": self.head(x)}

    def run_block(self, number, x, mask):
        block = self.blocks[number]
        return self.add_sublayers(block, x, lambda y: block.attend(y, mask), block.mlp)

    def add_sublayers(self, block, x, attention, mlp):
        for norm, sublayer in ((block.norm_1, attention), (block.norm_2, mlp)):
            x = x + sublayer(norm(x)) if self.causal else norm(x + sublayer(x))
        return x


class Reference(Dense):
    """It has the parameters of `module`, which these options made. Routers are linear, and gates sigmoids."""

    capacity, threshold = 1, 0

    def __init__(self, causal, module, rule, experts=None, routing=None):
        super().__init__(causal)
        self.rule, self.experts, self.routing = rule, experts or {}, routing or {}
        own = dict(super().named_parameters())
        self.weights = {
            name: own.get(name, nn.Parameter(torch.empty(p.shape))) for name, p in module.named_parameters()
        }
        for name, parameter in module.named_parameters():
            self.weights[name].detach().copy_(parameter)

    def named_parameters(self, recurse=True):
        return self.weights.items()

    def forward(self, input_ids, attention_mask):
        self.real, self.losses, self.chosen = attention_mask == 1, [], {}
        return super().forward(input_ids, attention_mask)

    def router_loss(self):
        return torch.stack(self.losses).mean()

    def choose(self, label, scores, real, capacity, keep_first=0, threshold=0):
        """Each token's gate, or 0."""
        top = choose_tokens(scores, real, "topk", capacity, keep_first)
        total = nn.functional.binary_cross_entropy_with_logits(scores[real], top[real].float(), reduction="sum")
        self.losses.append(total / max(real.sum(), 1))
        above = choose_tokens(scores - threshold, real, "threshold", capacity, keep_first)
        self.chosen[label] = top if self.rule == "topk" else above
        return scores.sigmoid() * self.chosen[label]

    def score(self, label, x):
        return x @ self.weights[f"mod.router.{label}.weight"] + self.weights[f"mod.router.{label}.bias"]

    def mix(self, number, x, real):
        name = f"mod.router.{number}.experts"
        shares = (x @ self.weights[f"{name}.weight"]).double().softmax(2)[..., : self.experts["experts"]]
        scores, total = shares.logit().float() + self.weights[f"{name}.bias"], 0
        for expert in range(self.experts["experts"]):
            prefix = f"mod.expert.{number}.{expert}.blocks.{number}.mlp."
            own = {key.removeprefix(prefix): each for key, each in self.weights.items() if key.startswith(prefix)}
            gates = self.choose(f"{number}.expert{expert}", scores[..., expert], real, self.experts["capacity"])
            total = total + gates[..., None] * torch.func.functional_call(self.blocks[number].mlp, own, x, strict=True)
        return total

    def run_block(self, number, x, mask):
        block, real, factors, is_routed = self.blocks[number], self.real, 1, number in self.routing.get("blocks", ())
        if is_routed:
            capacity = min(self.routing["capacity"], self.capacity)
            gates = self.choose(str(number), self.score(number, x), real, capacity, threshold=self.threshold)
            real = kept = self.chosen[str(number)]
            positions, window = torch.arange(x.shape[1]), self.routing.get("window", 0)
            is_near = (positions[:, None] - positions).abs() < window
            if self.routing["keys"] == "router":
                label, share = f"{number}.keys", self.routing["key_capacity"]
                key_gates = self.choose(label, self.score(label, x), self.real, share, keep_first=int(not window))
                kept, factors = self.chosen[label], torch.where(is_near, 1, key_gates[:, None, None])
            if self.routing["keys"] != "all":
                mask = mask + torch.where(is_near | kept[:, None, None], 0, -1e9)
        mlp = (lambda y: self.mix(number, y, real)) if number in self.experts.get("blocks", ()) else block.mlp
        y = self.add_sublayers(block, x, lambda y: block.attend(y, mask, factors), mlp)
        return x + gates[..., None] * (y - x) if is_routed else y
