"""The Hub, PEFT and Trainer."""
