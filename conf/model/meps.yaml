hidden: [128, 128, 128]
dropout: 0.1
