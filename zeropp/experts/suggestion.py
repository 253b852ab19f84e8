def suggest_at_first_forward(manager, config):
    pass
