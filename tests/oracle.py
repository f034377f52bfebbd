"""The oracle is the paper's equations written plainly: float64, whole logits, one forward pass for each pair.

It shares no code with sio. The three views are three sets of weights in transformers' own model.
"""

import math
from types import SimpleNamespace

import torch
from torch.func import functional_call
from transformers.modeling_layers import GradientCheckpointingLayer

import tiny


class Oracle:
    def __init__(self, family, policy, adapter=tiny.ADAPTER):
        self.model = tiny.model(family, torch.float64).requires_grad_(False)
        self.scale = adapter.alpha / math.sqrt(adapter.rank)
        self.trained = {
            name: t.detach().cpu().double().requires_grad_() for name, t in policy.trainable().items()
        }

    def logits(self, view, prompt, response):
        """[len(response), V]: the logits that predict each token of the response."""
        inputs = {"input_ids": torch.tensor([prompt + response]), "use_cache": False}
        output = functional_call(self.model, self._weights(view), kwargs=inputs, tie_weights=False)
        return output.logits[0, len(prompt) - 1 : -1].double()

    def log_prob(self, prompt, response, temperature=1.0):
        log_probs = (self.logits("posterior", prompt, response) / temperature).log_softmax(-1)
        return log_probs[range(len(response)), response].sum()

    def sampled_loss(self, old, group, objective):
        """L_SIO for (prompts, [(response, reward, variant, temperature)]), and the share clipped."""
        objective = _flat(objective)
        prompts, members = group
        mean_reward = sum(reward for _, reward, _, _ in members) / len(members)
        loss = clipped = 0
        for response, reward, variant, temperature in members:
            advantage = reward - mean_reward
            now, then = (model.log_prob(prompts[variant], response, temperature) for model in (self, old))
            ratio = ((now - then.detach()) / len(response)).exp()
            surrogate = _surrogate(ratio, advantage, objective)
            clipped += bool(surrogate != ratio * advantage)
            loss += -objective.gspo * surrogate + self._token_terms(
                old, prompts, response, advantage, objective
            )
        return loss / len(members), clipped / len(members)

    def choice_loss(self, old, prompts, labels, gold, gold_share, objective):
        objective = _flat(objective)
        now, then = (model.label_log_probs(prompts, labels) for model in (self, old))
        q, q_old = now.softmax(1), then.detach().softmax(1)
        rewards = torch.tensor([float(c == gold) for c in range(len(labels))], dtype=torch.float64)
        weight = ((1 - gold_share) * q_old + gold_share * rewards) / len(prompts)
        baseline = (weight * rewards).sum()
        loss = -objective.off_label * now.exp().sum(1).log().mean()
        for c, label in enumerate(labels):
            advantage = rewards[c] - baseline
            for j in range(len(prompts)):
                loss -= (
                    objective.gspo * weight[j, c] * _surrogate(q[j, c] / q_old[j, c], advantage, objective)
                )
            loss += weight[:, c].sum() * self._token_terms(old, prompts, label, float(advantage), objective)
        return loss

    def gold_loss(self, prompts, gold, objective):
        objective = _flat(objective)
        losses = [-self.log_prob(prompt, gold) / len(gold) for prompt in prompts]
        loss = max(losses) if objective.worst_order else sum(losses) / len(losses)
        return objective.sft * loss + self._token_terms(self, prompts, gold, 0, objective)

    def focus(self, prompt, spans):
        """From transformers' own attention weights. The right item's span comes first."""
        inputs = {"input_ids": torch.tensor([prompt]), "use_cache": False, "output_attentions": True}
        layers = functional_call(
            self.model, self._weights("prior"), kwargs=inputs, tie_weights=False
        ).attentions
        losses = []
        for weights in layers[int(0.4 * len(layers)) :]:
            after = weights[0].mean(0)[max(end for _, end in spans) :][-64:]
            masses = torch.stack([after[:, start:end].sum(-1) for start, end in spans])
            item, whole = masses[0] + 1e-7, masses.sum(0) + 1e-7
            losses.append(-(item.sum() / whole.sum()).log() - (item[-1] / whole[-1]).log())
        return sum(losses) / len(losses)

    def hidden_si(self, prompts, response, common):
        """A whole pass for each prompt. With two layers, both are read."""
        outputs = []
        layers = [module for module in self.model.modules() if isinstance(module, GradientCheckpointingLayer)]
        hooks = [layer.register_forward_hook(lambda _, __, out: outputs.append(out[0])) for layer in layers]
        for prompt in prompts:
            self.logits("prior", prompt, (*response[:-1], 0))
        for hook in hooks:
            hook.remove()
        count = common + len(response) - 1
        shares = []
        for depth in range(len(layers)):
            by_prompt = zip(prompts, outputs[depth :: len(layers)], strict=True)
            states = torch.stack([out[len(prompt) - common :][:count] for prompt, out in by_prompt])
            states = states / states.square().mean(-1, keepdim=True).sqrt()
            shares.append((states.var(0) / states.flatten(0, 1).var(0)).mean(-1))
        by_token = sum(shares) / len(shares)
        return (by_token[: common - 1].mean() + by_token[common - 1 :].mean()) / 2

    def label_log_probs(self, prompts, labels):
        return torch.stack(
            [torch.stack([self.log_prob(prompt, label) for label in labels]) for prompt in prompts]
        )

    def _token_terms(self, old, prompts, response, advantage, objective):
        reference, prior, posterior = (
            torch.stack([self.logits(view, prompt, response) for prompt in prompts])
            for view in ("reference", "prior", "posterior")
        )
        w = torch.full((len(prompts),), 1 / len(prompts), dtype=torch.float64)
        if objective.weights == "reward_aligned":
            means = torch.stack(
                [old.log_prob(prompt, response).detach() / len(response) for prompt in prompts]
            )
            w = (((advantage > 0) - (advantage < 0)) * means).softmax(0)
        mixture = sum(w_j * p for w_j, p in zip(w, reference.softmax(-1), strict=True))
        di = sum(w_j * kl(p, mixture) for w_j, p in zip(w, prior.softmax(-1), strict=True)).mean()
        # With no scale or cap on the logits, z_v is what the posterior adds to the prior.
        l2 = ((posterior - prior) ** 2).sum(-1).mean()
        return objective.di * di + objective.si * jsd(posterior.softmax(-1)).mean() + objective.l2 * l2

    def _weights(self, view):
        weights = {}
        for key, tensor in self.trained.items() if view != "reference" else ():
            name, part = key.rsplit(".", 1)
            if part == "down" or (name == "value_head" and view == "prior"):
                continue
            module = self.model.get_submodule("lm_head" if name == "value_head" else name)
            change = tensor if part == "offset" else self.scale * tensor @ self.trained[f"{name}.down"]
            change = change.T if type(module).__name__ == "Conv1D" else change
            weights[f"{'lm_head' if name == 'value_head' else name}.weight"] = module.weight + change
        return weights


def log_prob(model, tokenizer, prompt, label):
    head, tail = (tokenizer(text, add_special_tokens=False).input_ids for text in (prompt, label + "<end>"))
    log_probs = model(torch.tensor([head + tail])).logits[0, len(head) - 1 : -1].log_softmax(-1)
    return log_probs[range(len(tail)), tail].sum().item()


def kl(p, q):
    return (p * (p / q).log()).sum(-1)


def jsd(distributions):
    return sum(kl(p, distributions.mean(0)) for p in distributions) / len(distributions)


def _flat(objective):
    return SimpleNamespace(**objective.model_dump())


def _surrogate(ratio, advantage, objective):
    return min(ratio * advantage, ratio.clamp(1 - objective.clip_low, 1 + objective.clip_high) * advantage)
