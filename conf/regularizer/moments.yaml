# null leaves MomentRegularizer its own default.
enabled: true
orders: null
tolerance: null
stiffness: null
dual_rate: null
weights: null
