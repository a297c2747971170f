name: adamw
lr: 0.003
epochs: null
batch_size: null
weight_decay: 0.1
decay: true
balance: ${presets.balance}
even_sampling: false
