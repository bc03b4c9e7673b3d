# The demo with alignment. The tint tracks the label in training, so a greater weight would erase the label too.
extends: demo
method: ccl-align
loss: {align_weight: 1}
