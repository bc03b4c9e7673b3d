# The demo with alignment, which is a penalty on the distance between the groups.
extends: demo
method: ccl-align
