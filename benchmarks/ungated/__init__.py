"""`cluster` and `train --table`, beside FlowSOM and Scyan."""
