"""The second stage of tuning: find promising layouts, time the model in each, and mix the best of them."""
