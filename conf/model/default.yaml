hidden: [16, 16, 16]
dropout: 0.2
