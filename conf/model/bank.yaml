hidden: [32, 32]
dropout: 0.2
