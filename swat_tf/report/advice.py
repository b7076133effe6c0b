"""What the names of attacks and warnings mean, for a reader who doesn't have the manual."""

import re

_ATTACKS = {
    "fgsm": "One gradient step. Never enough by itself.",
    "pgd": "Projected gradient descent.",
    "apgd-ce": "Auto-PGD on the cross-entropy.",
    "apgd-t": "Auto-PGD towards the likeliest wrong classes.",
    "fab-t": "Looks for the nearest decision boundary.",
    "shrinking-pgd": "Finds a mistake beyond epsilon, and carries it in.",
    "square": "Random search, without gradients.",
    "finite-differences": "Estimates the gradient from queries.",
    "choice-search": "Changes one category or step at a time, from several random starts.",
    "every-choice": "Tries every combination of categories and steps, where there are few enough.",
    "own-gradient": "Auto-PGD on the gradient as the model gives it, with nothing passed straight through.",
    "transfer": "Attacks another model, and tries the result here.",
    "transfer-t": "The same, towards chosen wrong classes.",
}

WHAT_TO_DO = {
    "no-gradients": "Give the float original of the model as the one to transfer from. For a served model, "
    "that is its export.",
    "near-chance": "Check the range of the inputs, the preprocessing that the model expects, and the order "
    "of its classes.",
    "missing-classes": "Run again with more time.",
    "missing-categories": "List the categories that an attacker can choose, or evaluate the export's folder.",
    "zero-gradients": "Take out or smooth what flattens the gradient, let the model return logits, and "
    "evaluate again.",
    "black-box-beats-white-box": "Run the standard suite, and transfer attacks from a similar model.",
    "one-step-beats-many": "Give your own attack more or longer steps, or run the standard suite.",
    "fgsm-gap": "Quote the robust accuracy. Train with the guarded swat method, or with more attack steps.",
    "unbounded-accuracy": "Look at the accuracy by class. If the model predicts more than one class, find "
    "what hides its gradients.",
    "random-outputs": "Take randomness out of inference. If it is the defence, average more gradient "
    "samples, or certify the model.",
    "training-examples": "Evaluate on examples that the model has never seen, and say that they are unseen.",
    "query-budget": "Run again with a larger budget. With a resume folder, finished work is not repeated.",
    "low-success-rate": "Run the attack with more steps, and evaluate the model for masked gradients.",
}


def describe_attack(name: str) -> str:
    return _ATTACKS.get(re.sub(r"-\d+$", "", name), "")
