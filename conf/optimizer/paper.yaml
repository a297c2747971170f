# The settings of the paper's released code, for its five datasets. They take minutes to hours.
name: ${presets.paper.name}
lr: ${presets.paper.lr}
epochs: ${presets.paper.epochs}
batch_size: ${presets.paper.batch_size}
weight_decay: 0.0
decay: false
balance: 0.0
even_sampling: ${presets.paper.even_sampling}
