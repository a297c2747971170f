# Any other keyword of lightning.Trainer can be added as +trainer.name=value.
accelerator: cpu
devices: 1
strategy: auto
precision: 32-true
max_epochs: null
