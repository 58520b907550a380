"""Ends a stock trainer's NCCL broadcast at one receiver, which publishes it. No engine joins the trainer's group."""
