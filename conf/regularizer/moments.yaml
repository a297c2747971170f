# null leaves MomentRegularizer its own default.
enabled: true
orders: null
decisions: null
tolerance: null
stiffness: null
dual_rate: null
weights: null
