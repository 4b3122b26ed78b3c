"""One algorithm of a user's that averages its gradients over the ranks, and one that forgets to."""

import torch

import millpond


@millpond.register_algorithm("forgetful")
class Forgetful(millpond.Algorithm):
    def __init__(self, policy, settings):
        super().__init__(policy, settings)
        self.optimizer = torch.optim.Adam(policy.parameters())

    def update(self, batches, progress):
        batch = next(batches)
        loss = -(self.policy.evaluate(batch).log_prob * batch.info.advantage).mean()
        self.optimizer.zero_grad()
        loss.backward()
        self.before_the_step()
        self.optimizer.step()
        return {"loss": loss.item()}

    def before_the_step(self):
        pass


@millpond.register_algorithm("careful")
class Careful(Forgetful):
    def before_the_step(self):
        self.average_gradients()
