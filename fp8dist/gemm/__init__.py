"""The scaled matrix product, and the call that makes it on each device."""
