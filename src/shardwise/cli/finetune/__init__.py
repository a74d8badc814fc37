"""`shardwise finetune`: from a file of texts or chats to a trained model."""
