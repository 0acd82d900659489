"""What every operation stands on: nodes, lazy blocks, cursors and checkpoints."""
