hidden: [64, 64]
dropout: 0.1
