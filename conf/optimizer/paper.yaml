# The settings of the paper's released code, for its five datasets. They take minutes to hours.
name: ${recipes.paper.name}
lr: ${recipes.paper.lr}
epochs: ${recipes.paper.epochs}
batch_size: ${recipes.paper.batch_size}
weight_decay: 0.0
decay: false
balance: 0.0
even_sampling: ${recipes.paper.even_sampling}
