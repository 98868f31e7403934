def all_but_one(round, clients, size, rng):
    return [client for client in range(clients) if client != round % clients]
