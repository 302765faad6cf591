"""One network with many kinds of weights, which PyTorch and nbtensor build from the same code."""

import numpy as np

IMAGES = ((np.arange(96).reshape(2, 3, 4, 4) * 29 % 32 - 16) / 8).astype(np.float32)
TOKENS = np.array([[1, 4, 2], [0, 3, 3]])


def build(nn):
    class Network(nn.Module):
        def __init__(self):
            super().__init__()
            self.eyes = nn.Sequential(
                nn.Conv2d(3, 2, 3), nn.BatchNorm2d(2), nn.ReLU(), nn.Flatten(), nn.Linear(8, 4)
            )
            self.words = nn.Embedding(5, 4)
            self.reader = nn.LSTM(4, 2, batch_first=True, bidirectional=True)
            self.mixer = nn.TransformerEncoderLayer(4, 2, 6, dropout=0.0, batch_first=True)
            self.head = nn.Linear(4, 5, bias=False)

        def forward(self, images, tokens):
            read, _ = self.reader(self.words(tokens))
            return self.head(self.mixer(read + self.eyes(images)[:, None]))

    return Network()
