hidden: [128, 64]
dropout: 0.1
