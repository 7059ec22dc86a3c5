# Published by github.com/sebastianrcnt/coolrl-lost-cities: back-to-back calls, without copies.
# A whole one-row call with its copies took 181 us there, so this curve flatters a server.
name: RTX 3090, MLP 365-512-512-512-22 (published back-to-back times)
state: float32[365]
reply: float32[22]
parameters: 723990
forward_us:
  1: 80
  4: 81
  16: 91
  64: 94
  256: 88
  1024: 162
# Not published, but inferred: a cost that hardly moves from batch 1 to 256 is launch time.
host_us:
  1: 80
  4: 81
  16: 91
  64: 94
  256: 88
  1024: 88
