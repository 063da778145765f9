"""Source of the models that the pictures are tested and benchmarked on. Each makes `model` and `loss`."""

IMPORTS = "import torch\nfrom torch import nn\nfrom torch.nn import functional as F\ntorch.manual_seed(0)\n"

MLP = """
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.middle, self.head = nn.Linear(4, 16), nn.Linear(16, 16), nn.Linear(16, 1)

model, x, y = Net(), torch.randn(32, 4), torch.randn(32, 1)
hidden = model.encoder(x).relu()
prediction = model.head(hidden)
loss = F.mse_loss(prediction, y)
"""

RESNET = """
class Block(nn.Module):
    def __init__(self, before, width, stride=1):
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(before, width, 3, stride, 1, bias=False), nn.BatchNorm2d(width)
        self.conv2, self.bn2 = nn.Conv2d(width, width, 3, 1, 1, bias=False), nn.BatchNorm2d(width)
        shortcut = nn.Sequential(nn.Conv2d(before, width, 1, stride, bias=False), nn.BatchNorm2d(width))
        self.downsample = shortcut if stride > 1 else None

    def forward(self, x):
        out = self.bn2(self.conv2(self.bn1(self.conv1(x)).relu()))
        out += self.downsample(x) if self.downsample else x
        return out.relu()

class ResNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(3, 4, 7, 2, 3, bias=False), nn.BatchNorm2d(4)
        for stage, (before, width, blocks) in enumerate([(4, 4, 3), (4, 8, 4), (8, 16, 6), (16, 32, 3)], 1):
            rest = [Block(width, width) for _ in range(blocks - 1)]
            setattr(self, f"layer{stage}", nn.Sequential(Block(before, width, width // before), *rest))
        self.fc = nn.Linear(32, 10)

    def forward(self, x):
        x = F.max_pool2d(self.bn1(self.conv1(x)).relu(), 3, 2, 1)
        return self.fc(self.layer4(self.layer3(self.layer2(self.layer1(x)))).mean((2, 3)))

model = ResNet()
logits = model(torch.randn(2, 3, 64, 64))
loss = F.cross_entropy(logits, torch.tensor([1, 2]))
"""

TRANSFORMER = """
class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.proj = nn.Linear(48, 144), nn.Linear(48, 48)

    def forward(self, x):
        q, k, v = (each.unflatten(-1, (4, 12)).transpose(1, 2) for each in self.qkv(x).chunk(3, -1))
        return self.proj(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))

class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.ln1, self.attn, self.ln2 = nn.LayerNorm(48), Attention(), nn.LayerNorm(48)
        self.mlp = nn.Sequential(nn.Linear(48, 192), nn.GELU(), nn.Linear(192, 48))

    def forward(self, x):
        x = x + self.attn(self.ln1(x))
        return x + self.mlp(self.ln2(x))

class GPT(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(100, 48), nn.Embedding(16, 48)
        self.blocks = nn.ModuleList(Block() for _ in range(12))
        self.norm, self.head = nn.LayerNorm(48), nn.Linear(48, 100, bias=False)
        self.head.weight = self.tokens.weight

    def forward(self, ids):
        x = self.tokens(ids) + self.positions(torch.arange(16))
        for block in self.blocks:
            x = block(x)
        return self.head(self.norm(x))

model, ids = GPT(), torch.randint(100, (4, 16))
logits = model(ids)
loss = F.cross_entropy(logits.flatten(0, 1), ids.flatten())
"""

RNN = """
model = nn.ModuleDict({"cell": nn.RNNCell(4, 8), "head": nn.Linear(8, 1)})
hidden, loss = torch.zeros(2, 8), 0
for x in torch.randn(STEPS, 2, 4):
    hidden = model["cell"](x, hidden)
    loss = loss + F.mse_loss(model["head"](hidden), x[:, :1])
"""

GAN = """
generator = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 2))
critic = nn.Sequential(nn.Linear(2, 32), nn.LeakyReLU(), nn.Linear(32, 1))
g_opt, d_opt = torch.optim.SGD(generator.parameters(), lr=0.1), torch.optim.SGD(critic.parameters(), lr=0.1)
real, fake = torch.randn(16, 2), generator(torch.randn(16, 8))
d_loss = F.softplus(-critic(real)).mean() + F.softplus(critic(fake.detach())).mean()
g_loss = F.softplus(-critic(fake)).mean()
"""

TWO_DEVICES = """
class Split(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(1000, 16)
        self.body = nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 1)).to(DEVICE)

    def forward(self, ids):
        return self.body(self.embedding(ids).to(DEVICE))

model = Split()
loss = model(torch.arange(8)).square().mean()
"""
