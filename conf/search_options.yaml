# null leaves a search its own default.
p: null
t: null
min_dropped: null
max_dropped: null
steps: null
time_limit: null
guard: null
acceptance: null
