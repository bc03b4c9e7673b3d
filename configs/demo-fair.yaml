# The demo with alignment.
extends: demo
method: ccl-align
