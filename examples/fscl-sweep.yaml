# From the top of the checkout: ccl sweep examples/fscl-sweep.yaml --local
config: demo
points:
  - {method: ccl}
  - {method: custom, loss.terms.fscl: {use: 'examples/fscl.py:FSCL', temperature: 0.1}}
  - {method: custom, loss.terms.fscl: {use: 'examples/fscl.py:FSCL', temperature: 0.5}}
